"""The official client meets each kind of failure, on each route, plain and streamed."""

import itertools
import logging

import openai
import pytest
from vllm.outputs import RequestError

from cluster.stream import GenerationFailed
from tests.deployments.gateway.failing import BODIES, FailingEngine
from tests.deployments.gateway.rig import gateway

MESSAGE = 'It was on two groups when they died. Do not "retry" it.'
FAILURES = [
    (GenerationFailed(MESSAGE, "fatal"), 422, "FatalRequestError"),
    (GenerationFailed(MESSAGE, "invalid"), 400, "BadRequestError"),
    (GenerationFailed(MESSAGE, "internal"), 500, "InternalServerError"),
    (GenerationFailed(MESSAGE, "unavailable"), 503, "ServiceUnavailableError"),
    (RequestError("validation_error", MESSAGE), 400, "BadRequestError"),
    (RequestError("paused", MESSAGE, retryable=True), 503, "ServiceUnavailableError"),
]


async def error_from(client, path, stream, **fields):
    resource = {
        "/v1/completions": client.completions,
        "/v1/chat/completions": client.chat.completions,
        "/v1/responses": client.responses,
    }[path]
    with pytest.raises(openai.APIError) as raised:
        reply = await resource.create(model="", stream=stream, **BODIES[path] | fields)
        async for _ in reply:
            pass
    return raised.value


def client_of(rig, **options):
    return openai.AsyncOpenAI(base_url=f"{rig.http.base_url}/v1", api_key="none", **options)


async def test_each_failure_keeps_its_message_and_status_and_logs_no_traceback(caplog, monkeypatch):
    async with gateway(engine_class=FailingEngine) as rig, client_of(rig, max_retries=0) as client:
        for name in ("vllm", "ray", "ray.serve"):
            monkeypatch.setattr(logging.getLogger(name), "propagate", True)
        for (failure, status, name), path, stream in itertools.product(
            FAILURES, BODIES, (False, True)
        ):
            rig.engines[0].failure = failure
            error = await error_from(client, path, stream)
            expected = {"message": MESSAGE, "type": name, "param": None, "code": status}
            assert error.body == expected, (path, stream)
            assert stream or error.status_code == status
            await error_from(client, "/v1/completions", stream, prompt=["a", "b"], n=2)
    assert [r.getMessage() for r in caplog.records if r.exc_info] == []


async def test_the_client_does_not_retry_a_fatal_request():
    async with gateway(engine_class=FailingEngine) as rig, client_of(rig, max_retries=2) as client:
        rig.engines[0].failure = GenerationFailed(MESSAGE, "fatal")
        for path, stream in itertools.product(BODIES, (False, True)):
            await error_from(client, path, stream)
        assert len(rig.engines[0].requests) == 2 * len(BODIES)
