"""A Gateway collects rarely, so counting references must free a request."""

import asyncio
import gc

import pytest

from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.rig import gateway

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4}


def scopes_of(marker):
    return [o for o in gc.get_objects() if type(o) is dict and o.get("query_string") == marker]


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


async def test_a_request_is_freed_as_it_ends(no_collector):
    async with gateway() as rig:
        for fields, status in (({}, 200), ({"stream": True}, 200), ({"top_p": 7}, 400)):
            # An open connection keeps its last request.
            options = {"json": CHAT | fields, "headers": {"Connection": "close"}}
            rig.engines[0].running.clear()
            reply = asyncio.create_task(rig.http.post("/v1/chat/completions?marked", **options))
            if status == 200:
                await eventually(lambda: scopes_of(b"marked"))
            rig.engines[0].running.set()

            assert (await reply).status_code == status
            await eventually(lambda: not scopes_of(b"marked"))
