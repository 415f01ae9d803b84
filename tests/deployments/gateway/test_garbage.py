"""A Gateway collects rarely, so counting references must free a request and its body."""

import asyncio
import gc
import json

import pytest

from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.rig import gateway

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4}
STREAMED = CHAT | {"stream": True}
ENDINGS = [
    (json.dumps(CHAT), 200),
    (json.dumps(STREAMED), 200),
    (json.dumps(CHAT)[:-1], 400),
    (json.dumps(CHAT | {"messages": 3}), 400),
    (json.dumps(CHAT | {"top_p": 7}), 400),
    (json.dumps(STREAMED | {"repetition_penalty": 1e-30}), 400),  # Refused as it is submitted.
]


def is_kept():
    return any(type(o) is dict and o.get("query_string") == b"marked" for o in gc.get_objects())


def post(rig, body):
    # An open connection keeps its last request.
    headers = {"Connection": "close", "Content-Type": "application/json"}
    return rig.http.post("/v1/chat/completions?marked", content=body, headers=headers)


@pytest.fixture
async def rig():
    async with gateway() as rig:
        gc.collect()
        gc.disable()
        yield rig
        gc.enable()


async def test_a_request_is_freed_however_it_is_answered(rig):
    for body, status in ENDINGS:
        assert (await post(rig, body)).status_code == status
        await eventually(lambda: not is_kept())


async def test_a_request_is_freed_when_its_client_leaves(rig):
    (engine,) = rig.engines
    engine.running.clear()
    for fields in (CHAT, STREAMED):
        reply = asyncio.create_task(post(rig, json.dumps(fields)))
        await eventually(lambda: engine.active)
        assert is_kept()
        reply.cancel()
        await eventually(lambda: not engine.active and not is_kept())
