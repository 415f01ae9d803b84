"""What a client gets of a vote, on each API."""

import asyncio
import json
import re

import pytest

from cluster.messages import LoopReport
from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.reciting import (
    MESSAGES,
    batch,
    chat,
    cohere,
    completions,
    each_way,
    invocations,
    messages,
    post,
    responses,
)
from tests.deployments.gateway.votes.rig import CHAT, after, says, stalls, votes

TOKENS = "/inference/v1/generate"
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"b": {"default": 0}}}}
TOOLS = [{"type": "function", "function": ADD}]


def dissent():
    """The first sample is wrong and quickest, four are right, and any more never end."""
    return [says(41, "No."), *[says(42, "Yes, yes.")] * 4, stalls()]


def calls(arguments):
    call = json.dumps({"name": "add", "arguments": arguments})
    return ["<think>", "Hm.", "</think>", "<tool_call>", call, "</tool_call>"]


@pytest.mark.parametrize(
    ("api", "stream"), each_way(chat, batch, completions, invocations, responses, messages, cohere)
)
async def test_the_reply_is_one_choice_with_the_winners_text_and_the_tally(api, stream, serve):
    async with serve(*dissent()) as (rig, engine):
        (answer,) = await api(rig.http, stream, **votes())
        await eventually(lambda: not engine.active)
    assert answer.text.endswith("It is \\boxed{42}")
    assert "41" not in answer.text
    tally = {"finished": 5, "agreeing": 4, "answers": {"42": 4, "41": 1}}
    assert answer.report["vote"] == tally | {"started": len(engine.requests)}
    assert len(engine.requests) < 8


def last_count(reply, name):
    """The last value of `name` anywhere in a reply or in its events."""
    return float(re.findall(rf'"{name}": ([\d.]+)', json.dumps(reply))[-1])


CHATTING = {"messages": MESSAGES, "max_tokens": 200}
IN_STREAM = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "total", "has_reasoning"),
    [
        (CHAT, CHATTING, "completion_tokens", True),
        ("/v1/completions", {"prompt": ["a", "b"], "max_tokens": 200}, "completion_tokens", False),
        ("/v1/responses", {"input": "a"}, "output_tokens", True),
        ("/v1/messages", CHATTING, "output_tokens", False),
        ("/cohere/v2/chat", CHATTING, "output_tokens", False),
        (
            TOKENS,
            {"token_ids": [5, 6], "sampling_params": {"max_tokens": 200}},
            "completion_tokens",
            False,
        ),
    ],
)
async def test_usage_counts_every_sample(path, body, total, has_reasoning, stream, serve):
    if "cohere" in path:
        pytest.importorskip("cohere")
    # The last sample to agree waits until the one that never ends has written all that it will.
    gate = asyncio.Event()
    scripts = says(42), says(42), after(gate, 42), stalls()
    async with serve(*scripts, enable_prompt_tokens_details=True) as (rig, engine):
        options = IN_STREAM if stream and total == "completion_tokens" else {}
        sending = asyncio.create_task(
            post(rig.http, path, body | votes() | options | {"stream": stream})
        )
        prompts = len(body.get("prompt", "a"))
        tokens = prompts * sum(map(engine.length_of, scripts))
        unwritten = prompts * engine.length_of(scripts[2][3:])
        await eventually(lambda: len(engine.written) == tokens - unwritten or sending.done())
        gate.set()
        reply = await sending
    assert last_count(reply, total) == tokens == len(engine.written)
    assert '"agreeing": 3' in json.dumps(reply)
    if has_reasoning:
        thinking = sum(len(engine.encode(script[1])) for script in scripts)
        assert last_count(reply, "reasoning_tokens") == thinking
        assert last_count(reply, "cached_tokens") == 0


async def test_the_winner_has_its_own_logprobs_and_the_first_samples_cache_hits(serve):
    async with serve(*dissent(), enable_prompt_tokens_details=True) as (rig, _):
        reply = await post(rig.http, CHAT, CHATTING | votes() | {"logprobs": True})
    assert {each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]} == {-1}
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


async def test_the_logprobs_of_all_samples_count_against_the_replys_limit(serve):
    settings = {"gateway": {"max_reply_logprobs": 100}}
    body = {"messages": MESSAGES, "max_tokens": 90, "logprobs": True}
    gate = asyncio.Event()
    script = [*stalls(gate, thinking="x" * 30), *says(42)[2:]]
    async with serve(script, settings=settings) as (rig, engine):
        assert engine.length_of(script) < 100
        stream = asyncio.create_task(rig.http.post(CHAT, json=body | votes()))
        await eventually(lambda: len(engine.requests) == 4 and len(engine.active) < 4)
        gate.set()
        response = await stream
    assert response.status_code == 400
    assert "gateway.max_reply_logprobs" in response.text


@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, CHATTING), ("/v1/messages", CHATTING), ("/v1/responses", {"input": "a"})],
)
async def test_a_stream_gets_comments_and_no_text_until_the_vote_is_over(path, body, serve):
    gate = asyncio.Event()
    async with (
        serve(after(gate, 42), sse_keep_alive_interval=1) as (rig, _),
        rig.http.stream(
            "POST", path, json=body | votes() | {"model": "m", "stream": True}
        ) as reply,
    ):
        before = ""
        async for text in (texts := reply.aiter_text()):
            if text.startswith(":"):
                break
            before += text
        gate.set()
        rest = "".join([text async for text in texts])
    assert "Well" not in before
    assert '"agreeing":3' in rest


async def test_a_streamed_call_wins_by_its_content_and_reaches_the_parser_token_by_token(serve):
    prose = ["<think>", "Hm.", "</think>", "No need."]
    scripts = prose, calls({"a": 1, "b": 0}), calls({"b": 0, "a": 1}), calls({"a": 1})
    body = CHATTING | {"tools": TOOLS, "stream": True, "return_token_ids": True}
    async with serve(*scripts) as (rig, _):
        chunks = await post(rig.http, CHAT, body | {"adaptive_compute": {"votes": 16}})
    choices = [chunk["choices"][0] for chunk in chunks]
    pieces = [call for each in choices for call in each["delta"].get("tool_calls") or ()]
    arguments = "".join(each["function"].get("arguments") or "" for each in pieces)
    assert json.loads(arguments) == {"a": 1, "b": 0}
    assert max(len(each.get("token_ids") or ()) for each in choices[3:]) == 1
    assert choices[-1]["finish_reason"] == "tool_calls"
    assert list(choices[-1]["adaptive_compute"]["vote"]["answers"].items())[1:] == [("[]", 1)]


async def test_of_samples_that_make_no_call_the_one_with_the_commonest_box_wins(serve):
    async with serve(says(41), says(42)) as (rig, _):
        (answer,) = await chat(rig.http, tools=TOOLS, adaptive_compute={"votes": 16})
    assert (answer.text, answer.report["vote"]["answers"]) == (says(42)[-1], {"[]": 3})


async def test_json_is_compared_by_its_content(serve):
    texts = '{"a": 1, "b": 2}', '{"b":2,"a":1}', '{ "a": 1.0, "b": 2 }'
    scripts = [["<think>", "Hm.", "</think>", text] for text in texts]
    fields = {"response_format": {"type": "json_object"}, "adaptive_compute": {"votes": 3}}
    async with serve(*scripts) as (rig, _):
        (answer,) = await chat(rig.http, **fields)
    assert answer.text == texts[0]
    assert answer.report["vote"]["answers"] == {texts[0]: 2}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_sample_ends_at_a_stop_string_and_votes_with_what_comes_before(stream, serve):
    script = [*says(42), " Or \\boxed{7}", asyncio.Event()]
    async with serve(script) as (rig, engine):
        (answer,) = await messages(rig.http, stream, stop=[" Or"], **votes())
        await eventually(lambda: not engine.active)
    assert (answer.ending, answer.text) == ("stop_sequence", "It is \\boxed{42}")
    assert answer.report["vote"]["answers"] == {"42": 3}


async def test_each_sample_has_all_of_max_tokens_and_one_that_runs_out_does_not_vote(serve):
    async with serve(says(41, "x" * 99), says(42)) as (rig, engine):
        limit = engine.length_of(says(42))
        (answer,) = await chat(rig.http, limit=limit, **votes())
    assert (answer.ending, answer.report["vote"]["answers"]) == ("stop", {"42": 3})


async def test_a_sample_whose_answer_was_rescued_does_not_win_over_a_whole_one(serve):
    rescued = ["<think>", "Hm.", LoopReport("early", reason="max_tokens"), *says(42)[2:]]
    async with serve(rescued, says(42)) as (rig, _):
        (answer,) = await chat(rig.http, **votes(3, effort="light"))
    assert (answer.ending, answer.report["vote"]["answers"]) == ("stop", {"42": 2})


async def test_with_no_answer_a_sample_with_a_reply_is_preferred_to_one_that_only_thought(serve):
    prose = "Roses are red, and so on."
    async with serve(["<think>", "Hm."], [*says(0)[:3], prose]) as (rig, _):
        (answer,) = await chat(rig.http, **votes())
    assert (answer.text, answer.report["vote"]["reason"]) == (prose, "no_answer")


async def test_a_long_winner_arrives_whole(serve):
    thinking = "".join(f"{number} " for number in range(400))
    async with serve(says(42, thinking)) as (rig, _):
        body = {"messages": MESSAGES, "max_tokens": 1900, "stream": True, "tools": TOOLS}
        chunks = await post(rig.http, CHAT, body | votes())
    assert "".join(c["choices"][0]["delta"].get("reasoning") or "" for c in chunks) == thinking


async def test_votes_are_counted_with_no_text_in_a_label(serve):
    async with serve(*dissent()) as (rig, engine):
        await chat(rig.http, **votes())
        page = (await rig.http.get("/metrics")).text
    lines = [line for line in page.splitlines() if line.startswith("thinkserve_vote")]
    assert any('outcome="split"' in line and line.endswith(" 1.0") for line in lines)
    winner = engine.length_of(dissent()[1])
    assert any('sample="winner"' in line and line.endswith(f" {winner}.0") for line in lines)
