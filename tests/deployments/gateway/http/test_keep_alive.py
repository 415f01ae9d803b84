import asyncio
import json

import anthropic
import httpx2
import openai
from starlette.responses import JSONResponse, StreamingResponse

from deployments.gateway import assembly
from deployments.gateway.http.keep_alive import KeepAlive
from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.failing import BODIES
from tests.deployments.gateway.rig import gateway

COMMENT = b": keep-alive\n\n"
SCOPE = {"type": "http", "asgi": {"spec_version": "2.4"}}


async def read_through_a_silence(rig, path, comments):
    """The engine sends no token until the client has had that many comments."""
    rig.engines[0].running.clear()
    text = b""
    async with rig.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as reply:
        async for piece in reply.aiter_bytes():
            text += piece
            if text.count(COMMENT) >= comments:
                rig.engines[0].running.set()
    return text


def replaying(text):
    def reply(_):
        return httpx2.Response(200, content=text, headers={"content-type": "text/event-stream"})

    return httpx2.Client(transport=httpx2.MockTransport(reply))


def events_read_by_openai(path, text):
    client = openai.OpenAI(api_key="none", base_url="http://127.0.0.1", http_client=replaying(text))
    return list(client.post(path, cast_to=object, stream=True, stream_cls=openai.Stream[object]))


async def test_by_default_each_route_sends_comments_that_the_openai_client_ignores(monkeypatch):
    monkeypatch.setattr(assembly, "DEFAULT_INTERVAL_S", 0.01)
    async with gateway() as rig:
        for path in BODIES:
            text = await read_through_a_silence(rig, path, comments=2)
            lines = [line for line in text.split(b"\n") if line.startswith(b"data: {")]
            assert lines
            assert events_read_by_openai(path, text) == [json.loads(line[6:]) for line in lines]


async def test_vllms_flag_sets_the_interval(monkeypatch):
    monkeypatch.setattr(assembly, "DEFAULT_INTERVAL_S", 3600)
    async with gateway(sse_keep_alive_interval=1) as rig:
        assert COMMENT in await read_through_a_silence(rig, "/v1/responses", comments=1)


async def test_an_interval_of_zero_sends_no_comments(monkeypatch):
    monkeypatch.setattr(assembly, "DEFAULT_INTERVAL_S", 1e-4)
    off = {"sse_keep_alive_interval": 0}
    async with gateway({"engine": off}, **off) as rig:
        body = {"prompt": "Hi", "max_tokens": 20, "stream": True}
        text = (await rig.http.post("/v1/completions", json=body)).content
    assert text.endswith(b"[DONE]\n\n")
    assert COMMENT not in text


async def test_a_pause_gets_comments_that_the_anthropic_client_ignores_and_they_end_with_it():
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    async def events():
        yield 'event: message_start\ndata: {"type": "message_start"}\n\n'
        await eventually(lambda: COMMENT in sent)
        yield 'event: message_stop\ndata: {"type": "message_stop"}\n\n'

    tasks = asyncio.all_tasks()
    await KeepAlive(StreamingResponse(events(), media_type="text/event-stream"), 0.01)(
        SCOPE, None, send
    )
    await eventually(lambda: asyncio.all_tasks() <= tasks)
    assert sent[-1] == b""

    client = anthropic.Anthropic(
        api_key="none", base_url="http://127.0.0.1", http_client=replaying(b"".join(sent))
    )
    stream = client.messages.create(model="m", messages=[], max_tokens=1, stream=True)
    assert [event.type for event in stream] == ["message_start", "message_stop"]


async def test_a_plain_reply_starts_no_comments():
    tasks, seen = asyncio.all_tasks(), set()

    async def send(_):
        seen.update(asyncio.all_tasks())

    await KeepAlive(JSONResponse({}), 0.01)(SCOPE, None, send)
    assert seen == tasks
