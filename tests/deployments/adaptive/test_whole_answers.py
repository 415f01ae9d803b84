"""Probes that fit the task: tool calls and JSON, and none for open requests."""

import itertools
from dataclasses import replace

import pytest

from deployments.adaptive.config import AdaptiveSettings, resolve
from deployments.adaptive.reading.task import Task
from scheduler_plugin.hints import Lane
from tests.deployments.adaptive.scripted import (
    EOS,
    MODEL,
    ScriptedSource,
    decode,
    encode,
    make_request,
    run,
)
from tests.deployments.adaptive.test_loop import FULL_RUN, SCHEMA, numbered

THINKING = "<think>\n" + numbered("City {} might be the one that they mean, or not.\n\n", 200)


def call(city="Lima"):
    return f'\n<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>{EOS}'


def asking_for(task, fields=True, **sampling):
    options = resolve(AdaptiveSettings(), {"adaptive_compute": fields}, MODEL, True, task)
    return replace(make_request(**sampling), adaptive=options)


def source_whose_probes_say(reply, probability=0.99999, answer=None):
    replies = itertools.cycle([reply] if isinstance(reply, str) else reply)
    whole = THINKING + "</think>" + call()
    return ScriptedSource(whole, lambda _: (next(replies), probability), answer or call())


async def test_the_same_call_twice_ends_the_thinking_and_is_not_written_again():
    source = source_whose_probes_say(call())
    received = await run(source, asking_for(Task("tool_call")))
    assert (received.report.reason, received.report.probes) == ("settled", 2)
    assert received.text.endswith("not.\n\n</think>" + call())
    assert len(received.token_ids) < 200
    assert not source.in_lane(Lane.CONTINUATION)
    assert received.report.probe_tokens == len(encode(call()))  # The second is the reply.
    assert not any(delta.output.new_logprobs for delta in received.deltas)
    for probe in source.in_lane(Lane.PROBE):
        assert decode(probe.core.prompt_token_ids).endswith("not.\n\n</think>")


async def test_a_probe_that_may_be_delivered_samples_as_its_request_does():
    source = source_whose_probes_say(call())
    received = await run(source, asking_for(Task("tool_call"), temperature=0.7, logprobs=2))
    assert {p.core.sampling_params.temperature for p in source.in_lane(Lane.PROBE)} == {0.7}
    rows = [row for d in received.deltas for row in d.output.new_logprobs.logprob_token_ids]
    assert [row[0] for row in rows] == received.token_ids


async def test_an_answer_whose_blocks_another_engine_will_read_is_written_again():
    source, transfer = source_whose_probes_say(call()), {"do_remote_decode": True}
    await run(source, asking_for(Task("tool_call"), extra_args={"kv_transfer_params": transfer}))
    assert not any(probe.core.sampling_params.extra_args for probe in source.in_lane(Lane.PROBE))
    (answer,) = source.in_lane(Lane.CONTINUATION)
    assert answer.core.sampling_params.extra_args == {"kv_transfer_params": transfer}


@pytest.mark.parametrize(
    ("replies", "probability"),
    [
        ([call("Lima"), call("Quito")], 0.99999),
        (call(), 0.999),
        (call("Lima " * 300), 0.99999),
    ],
    ids=["other arguments", "unsure", "too long"],
)
async def test_otherwise_the_reply_is_unchanged_and_the_cost_is_bounded(replies, probability):
    source = source_whose_probes_say(replies, probability)
    received = await run(source, asking_for(Task("tool_call"), {"threshold": 0.999}))
    assert received.text == source.output
    assert 0 < received.report.probe_tokens <= 80 + 128 + 0.04 * len(received.token_ids)


async def test_a_request_that_needs_no_call_is_not_pushed_into_one_and_costs_little():
    source = source_whose_probes_say("\nNone of these functions fits, so here is an essay." + EOS)
    received = await run(source, asking_for(Task("tool_call")))
    assert received.text == source.output
    assert received.report.probe_tokens == 2 * received.report.probes


async def test_a_probe_for_json_runs_under_the_requests_schema_and_compares_content():
    spellings = ['{"a": 1, "b": 2}' + EOS, '{"b":2,\n"a":1}' + EOS]
    source = source_whose_probes_say(spellings, answer=spellings[0])
    received = await run(source, asking_for(Task("json"), structured_outputs=SCHEMA))
    assert (received.report.reason, received.report.probes) == ("settled", 2)
    for probe in source.in_lane(Lane.PROBE):
        assert probe.core.sampling_params.structured_outputs == SCHEMA
        assert probe.core.reasoning_ended


@pytest.mark.parametrize(
    ("server", "fields", "may_settle"),
    [
        ({}, None, False),
        ({}, True, True),
        ({"settle_tool_calls": True}, None, True),
        ({"max_changed": 0.05}, None, True),
        ({"max_changed": 0.05, "settle_tool_calls": False}, True, False),
        ({"method": "logprob", "settle_tool_calls": False}, None, False),
    ],
)
def test_calls_settle_only_on_request_or_on_evidence(server, fields, may_settle):
    settings, body = AdaptiveSettings(enabled=True, **server), {"adaptive_compute": fields}
    assert resolve(settings, body, MODEL, True, Task("tool_call")).may_settle is may_settle


async def test_an_open_request_still_gets_its_answer_before_the_limit():
    received = await run(ScriptedSource(FULL_RUN), asking_for(Task("open"), max_tokens=100))
    assert received.report.reason == "max_tokens"
