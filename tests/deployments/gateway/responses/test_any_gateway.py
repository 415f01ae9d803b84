"""A response that one Gateway made is there on every other."""

import asyncio
import pickle
from itertools import cycle

import pytest
from vllm.tokenizers import get_tokenizer

from cluster.transport.link import Link
from deployments.gateway.responses import finder
from deployments.gateway.responses.record import PAGE_BYTES
from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.responses.rig import (
    cancel,
    create,
    events_of,
    every_use_of,
    following,
    gateways,
    get,
    made,
    start_stream,
)
from tests.deployments.gateway.several import several_models
from tests.support.models import tiny_dense


def last_prompt(engine):
    return get_tokenizer(tiny_dense()).decode(engine.requests[-1].core.prompt_token_ids)


async def test_a_conversation_goes_from_gateway_to_gateway():
    async with gateways(3) as (_, first, second, third):
        one = await made(first, input="one", max_output_tokens=3)
        *_, last = [
            event
            async for event in events_of(
                await create(second, input="two", previous_response_id=one["id"], stream=True)
            )
        ]
        two = last["response"]
        await made(third, input="three", previous_response_id=two["id"])
        from_the_store = last_prompt(third.engines[0])

        texts = zip(["user", "assistant"] * 3, ["one", "aaa", "two", "aa", "three"], strict=False)
        await made(third, input=[{"role": role, "content": text} for role, text in texts])
        assert from_the_store == last_prompt(third.engines[0])
        for rig in (first, second, third):
            assert [(await get(rig, each["id"])).json() for each in (one, two)] == [one, two]

        unstored = await made(first, store=False)
        assert (await get(second, unstored["id"])).status_code == 404
        refusal = await get(second, one["id"], stream=True)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "stream")

        # The last response to get an id has it, wherever the first one is.
        for rig, text in ((first, "old"), (second, "new")):
            await made(rig, request_id="same", instructions=text)
        await made(third, request_id="same", previous_response_id="same", instructions="newest")
        for rig in (first, second, third):
            assert (await get(rig, "same")).json()["instructions"] == "newest"


async def test_a_background_response_is_followed_and_cancelled_from_another_gateway():
    async with gateways(2) as (_, maker, other):
        engine = maker.engines[0]
        await start_stream(maker, "followed")
        assert (await get(other, "followed")).json()["status"] == "queued"
        async with following(other, "followed") as reply:
            stream = events_of(reply)
            events = [await anext(stream)]
            engine.running.set()
            events += [event async for event in stream]
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert "".join(event.get("delta", "") for event in events) == "a" * 8
        assert events[-1]["response"] == (await get(other, "followed")).json()
        for after in (0, 3, len(events) - 1, len(events) + 9):
            reply = await get(other, "followed", stream=True, starting_after=after)
            assert [event async for event in events_of(reply)] == events[after + 1 :]

        await start_stream(maker, "unwanted")
        async with following(other, "unwanted") as reply:
            assert (await cancel(other, "unwanted")).json()["status"] == "cancelled"
            await reply.aread()  # vLLM's own stream would never end.
        await eventually(lambda: not engine.active)
        assert (await get(maker, "unwanted")).json()["status"] == "cancelled"


async def test_a_background_response_that_fails_says_why(caplog):
    async with gateways(2) as (_, maker, other):
        engine = maker.engines[0]
        await start_stream(maker, "streamed")
        await made(maker, background=True, request_id="whole")
        await eventually(lambda: len(engine.active) == 2)
        maker.replicas.kill(engine.name)
        await eventually(lambda: not maker.responses.store.running)
        replies = [(await get(other, name)).json() for name in ("streamed", "whole")]
    for reply in replies:
        assert (reply["status"], reply["error"]["code"]) == ("failed", "ServiceUnavailableError")
        assert "engine" in reply["error"]["message"]
    assert not [each for each in caplog.records if each.exc_info]


async def test_a_background_response_needs_a_readable_id_and_an_end_before_its_follow_up():
    async with gateways(1) as (_, rig):
        await start_stream(rig, "running")
        refusals = [
            await create(rig, previous_response_id="running"),
            *[await create(rig, background=True, request_id=name) for name in ("", "a/b")],
        ]
        rig.engines[0].running.set()
    assert [(each.status_code, each.json()["error"]["param"]) for each in refusals] == [
        (400, "previous_response_id"),
        (400, "request_id"),
        (400, "request_id"),
    ]


async def test_a_follow_up_has_the_tool_call_that_it_answers(monkeypatch):
    template = "{% for each in messages %}{{ each | tojson }}{% endfor %}"
    options = {"tool_call_parser": "hermes", "enable_auto_tool_choice": True}
    call = '<tool_call>{"name": "look", "arguments": {"at": "Paris"}}</tool_call>'
    tokens = get_tokenizer(tiny_dense()).encode(call)
    monkeypatch.setattr("tests.deployments.gateway.rig.letter", cycle(tokens).__next__)
    tools = [{"type": "function", "name": "look", "parameters": {"type": "object"}}]
    question = {"role": "user", "content": "Weather?"}
    async with gateways(1, chat_template=template, **options) as (_, rig):
        first = await made(rig, input=[question], tools=tools, max_output_tokens=len(tokens))
        (item,) = first["output"]
        result = {"type": "function_call_output", "call_id": item["call_id"], "output": "22"}
        await made(rig, input=[result], previous_response_id=first["id"])
        from_the_store = last_prompt(rig.engines[0])
        await made(rig, input=[question, item, result])
        assert "Paris" in from_the_store == last_prompt(rig.engines[0])


async def test_a_gateway_that_does_not_answer_causes_no_404_and_holds_up_no_other(monkeypatch):
    async with gateways(3) as (serve, asked, healthy, frozen):
        await start_stream(frozen, "stuck")
        fine = await made(healthy)
        monkeypatch.setattr(finder, "TIMEOUT_S", 0.5)
        with monkeypatch.context() as patch:
            patch.setattr(frozen.responses.store, "find_response", lambda _: asyncio.Future())
            assert (await get(asked, fine["id"])).json() == fine
            assert [status for status, _ in await every_use_of(asked, None, "stuck")] == [503] * 4

        async with following(asked, "stuck") as reply:
            stream = events_of(reply)
            await anext(stream)
            frozen.peers.endpoint.close()
            assert [event["type"] async for event in stream][-1] == "error"
        reply = await get(asked, "stuck")
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        serve.unlist(frozen)
        assert (await get(asked, "stuck")).status_code == 404


async def test_a_stream_goes_on_after_a_link_is_reset():
    async with gateways(2) as (serve, maker, other):
        await start_stream(maker, "followed")
        async with following(other, "followed") as reply:
            stream = events_of(reply)
            events = [await anext(stream)]
            serve.replicas.reset_links(maker.name)
            maker.engines[0].running.set()
            events += [event async for event in stream]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == "response.incomplete"


async def test_a_large_response_crosses_links_in_small_frames(monkeypatch):
    frames, send = [], Link.send
    large = {"metadata": {"notes": "é" * 30_000}, "truncation": "auto"}
    large["instructions"] = " " * 1_500_000
    large["input"] = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]
    async with gateways(2) as (serve, maker, other):
        reply = await create(maker, request_id="large", background=True, stream=True, **large)
        events = [event async for event in events_of(reply.raise_for_status())]

        def measuring(link, message):
            frames.append(len(pickle.dumps(message)))
            send(link, message)

        monkeypatch.setattr(Link, "send", measuring)
        for has_left in (False, True):
            if has_left:
                serve.unlist(maker)
                await serve.exit(maker)
            assert (await get(other, "large")).json() == events[-1]["response"]
            again = await get(other, "large", stream=True, starting_after=0)
            assert [event async for event in events_of(again)] == events[1:]
            await made(other, previous_response_id="large")
    assert PAGE_BYTES < max(frames) < 4 * PAGE_BYTES


@pytest.mark.parametrize("is_on", [True, False])
async def test_a_response_outlives_its_model(is_on, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", str(int(is_on)))
    async with several_models() as rig:
        rig.deploy(old={})
        await rig.start_engine("old")
        response = await made(rig, model="old", input="Remember me")
        rig.deploy(new={})
        await eventually(lambda: rig.disconnected == ["old"])
        reply = await get(rig, response["id"])
        if not is_on:
            assert reply.status_code == 404
            return
        assert reply.json() == response
        engine = await rig.start_engine("new")
        await made(rig, model="new", previous_response_id=response["id"])
        assert "Remember me" in last_prompt(engine)
