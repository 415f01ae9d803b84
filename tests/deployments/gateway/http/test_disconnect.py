"""A stream whose client leaves gives up its engine's slot, wherever it is waiting."""

import asyncio
import gc
import logging

import pytest
import pytest_asyncio
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from tests.deployments.gateway.rig import gateway

pytestmark = pytest.mark.asyncio(loop_scope="module")

MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 400},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 400},
    "/v1/messages": {"model": "tiny", "messages": MESSAGES, "max_tokens": 400},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 400},
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig():
    async with gateway(served_model_name="tiny") as rig:
        gc.disable()  # A collection would close a stream that was only dropped.
        yield rig
        gc.enable()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("waits_for", ["a token", "the client to read"])
async def test_a_client_that_leaves_ends_the_request(rig, path, waits_for, monkeypatch, caplog):
    (engine,) = rig.engines
    engine.running.clear()
    send, stuck = RequestResponseCycle.send, []

    async def send_until_the_engine_runs(cycle, message):
        if engine.running.is_set():
            engine.running.clear()
            stuck.append(message)
            await asyncio.Future()
        await send(cycle, message)

    monkeypatch.setattr(RequestResponseCycle, "send", send_until_the_engine_runs)
    async with rig.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
        assert response.status_code == 200
        await until(lambda: engine.active)
        if waits_for == "the client to read":
            engine.running.set()
            await until(lambda: stuck)
    await until(lambda: not engine.active)
    assert [each.message for each in caplog.records if each.levelno >= logging.ERROR] == []
