"""A Gateway that is draining, as its clients see it."""

import asyncio
import json
import socket

import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

from deployments.gateway.http.drain import Drain
from tests.cluster.stand_ins import eventually

STREAM, WHOLE = "/v1/completions", "/v1/chat/completions"


@pytest.fixture
def may_finish():
    return asyncio.Event()


@pytest.fixture
def drain(may_finish):
    async def events():
        yield "data: begun\n\n"
        await may_finish.wait()
        yield "data: finished\n\n"

    async def whole(_):
        await may_finish.wait()
        return PlainTextResponse("finished")

    routes = [
        Route(STREAM, lambda _: StreamingResponse(events(), media_type="text/event-stream")),
        Route(WHOLE, whole),
        Route("/{rest:path}", lambda _: PlainTextResponse("")),
    ]
    return Drain(Starlette(routes=routes))


@pytest.fixture
async def http(drain):
    listening = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(drain, lifespan="off", log_config=None))
    serving = asyncio.create_task(server.serve([listening]))
    url = f"http://127.0.0.1:{listening.getsockname()[1]}"
    async with httpx.AsyncClient(base_url=url, timeout=60) as client:
        yield client
    server.should_exit = True
    await serving


async def test_open_requests_finish_while_new_ones_and_the_health_check_get_503(
    drain, http, may_finish
):
    assert (await http.get("/health")).status_code == 200
    replies = asyncio.gather(http.get(STREAM), http.get(WHOLE))
    await eventually(lambda: drain.open_requests == 2)
    drain.begin()

    paths = ["/health", STREAM, "/tokenize", "/metrics", "/admin/scheduler"]
    assert [(await http.get(path)).status_code for path in paths] == [503, 503, 503, 200, 200]
    assert (await http.get(STREAM)).headers["Retry-After"] == "1"

    may_finish.set()
    assert [reply.text for reply in await replies] == [
        "data: begun\n\ndata: finished\n\n",
        "finished",
    ]
    await eventually(lambda: drain.open_requests == 0)


async def test_requests_that_are_cut_end_with_an_error(drain, http):
    whole = asyncio.create_task(http.get(WHOLE))
    async with http.stream("GET", STREAM) as stream:
        lines = stream.aiter_lines()
        assert await anext(lines) == "data: begun"
        await eventually(lambda: drain.open_requests == 2)
        drain.begin()
        drain.cut()
        error, done = [line.removeprefix("data: ") async for line in lines if line]
    assert (json.loads(error)["error"]["code"], done) == (503, "[DONE]")
    assert (await whole).json() == json.loads(error)
    assert (await whole).status_code == 503
    await eventually(lambda: drain.open_requests == 0)
