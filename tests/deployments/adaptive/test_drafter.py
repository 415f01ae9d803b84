"""Drafts in the loop: what the client gets, and what the engine is asked for."""

import asyncio
import time
from dataclasses import replace

import pytest
from vllm.sampling_params import StructuredOutputsParams

from cluster.messages import AuditPlan, LoopProgress
from cluster.stream import GenerationFailed
from deployments.adaptive.audit.ledger import Ledger
from deployments.adaptive.audit.served_model import ServedModel
from deployments.adaptive.config import AdaptiveSettings, resolve
from deployments.adaptive.presets import DRAFT_THRESHOLD
from deployments.adaptive.reading.task import Task
from deployments.adaptive.request_body import sets_own_rule
from deployments.gateway.early_exit.tenant_policy import TenantPolicy
from scheduler_plugin.hints import Lane
from tests.deployments.adaptive.scripted import (
    EOS,
    MODEL,
    TURNS_PER_STEP,
    ScriptedSource,
    chat_prompt,
    decode,
    encode,
    is_draft,
    loop_over,
    run,
    turns,
)
from tests.deployments.adaptive.test_loop import SCHEMA
from tests.deployments.adaptive.test_whole_answers import THINKING, asking_for, call

DRAFT = {"draft_first": True, "threshold": 1}
FULL_RUN = THINKING + "</think>" + call()
EMPTY_BLOCK = "<think>\n\n</think>"
SERVED = ServedModel(MODEL, has_markers=True, config_hash="", conflict="")
SURE = 0.9999
SOLUTION = "\nForty and two make \\boxed{42}." + EOS


def for_a_call(fields=DRAFT, **sampling):
    return asking_for(Task("tool_call"), fields, **sampling)


def drafting(text=None, probability=SURE, output=FULL_RUN, **script):
    return ScriptedSource(output, draft=(text or call("Quito"), probability), **script)


def unsure_of(word, text):
    return [0.3 if word in decode([token]) else SURE for token in encode(text)]


@pytest.mark.parametrize("tokens_per_delta", [1, 5])
async def test_a_sure_draft_is_the_reply_and_is_written_once(tokens_per_delta):
    source = drafting(tokens_per_delta=tokens_per_delta)
    received = await run(source, for_a_call())
    assert received.text == EMPTY_BLOCK + call("Quito")
    assert (received.report.exit, received.report.reason) == ("early", "draft")
    assert received.report.discarded_tokens == source.generated["r"] - 1
    assert [request.lane for request in source.requests] == [Lane.NORMAL, Lane.TAKEOVER]
    assert str(received.finish_reason) == "stop"


async def test_a_draft_samples_as_its_request_does_and_takes_over_its_slot():
    source = drafting('{"a": 1}' + EOS)
    sampling = {"temperature": 0.7, "top_p": 0.8, "seed": 5, "structured_outputs": SCHEMA}
    await run(source, asking_for(Task("json"), DRAFT, **sampling))
    main, draft = source.requests
    assert {name: getattr(draft.core.sampling_params, name) for name in sampling} == sampling
    assert draft.core.reasoning_ended
    assert draft.parent == main.id in source.open_at_admission[draft.id]


@pytest.mark.parametrize("logprobs", [None, 2])
@pytest.mark.parametrize("probability", [SURE, 0.2], ids=["kept", "thrown away"])
async def test_logprobs_come_only_if_asked_for_and_line_up(logprobs, probability):
    received = await run(drafting(probability=probability), for_a_call(logprobs=logprobs))
    tables = [delta.output.new_logprobs for delta in received.deltas]
    if logprobs is None:
        assert not any(tables)
    else:
        assert [row[0] for t in tables for row in t.logprob_token_ids] == received.token_ids


@pytest.mark.parametrize("probability", [SURE, 0.2], ids=["kept", "thrown away"])
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("prompt_end", ["", "<think>\n"])
async def test_the_client_hears_of_its_own_prompt_only(probability, seed, prompt_end):
    source = drafting(probability=probability, output=FULL_RUN.removeprefix(prompt_end))
    received = await run(source, for_a_call(prompt=chat_prompt() + prompt_end, seed=seed))
    assert [delta.output.events for delta in received.deltas if delta.output.events] == [["r"]]
    assert received.deltas[0].output.prefill_stats
    assert (prompt_end + received.text) in (FULL_RUN, EMPTY_BLOCK + call("Quito"))


async def test_a_draft_is_dropped_at_its_first_unsure_token():
    text = call("Quito and the many other places that the user may have meant")
    source = drafting(text, unsure_of("other", text))
    received = await run(source, for_a_call())
    assert received.text == FULL_RUN
    assert received.report.reason is None
    assert len(received.report.draft.confidences) == len(encode(text.partition(" places")[0]))
    assert source.generated["r-draft"] < len(encode(text))
    in_vain = source.generated["r"] - 1 + source.generated["r-draft"]
    assert received.report.discarded_tokens == in_vain


@pytest.mark.parametrize(("seed", "resumes_after"), [(None, "<think>"), (7, "")])
async def test_the_thinking_takes_the_slot_back_and_does_not_choose_again(seed, resumes_after):
    source = drafting(probability=0.2)
    received = await run(source, for_a_call(seed=seed))
    main, draft, thinking, *_ = source.requests
    assert received.text == FULL_RUN
    assert decode(thinking.core.prompt_token_ids) == chat_prompt() + resumes_after
    assert (thinking.lane, thinking.parent) == (Lane.TAKEOVER, draft.id)
    assert main.id not in source.open_at_admission[thinking.id]


async def test_later_probes_branch_off_the_thinking_that_was_resumed():
    source = drafting(probability=0.2, reply=lambda _: (call(), 0.99999))
    received = await run(source, for_a_call({"draft_first": True, "settle_tool_calls": True}))
    _, thinking = source.in_lane(Lane.TAKEOVER)
    assert received.report.reason == "settled"
    assert {probe.parent for probe in source.in_lane(Lane.PROBE)} == {thinking.id}


@pytest.mark.parametrize(
    "text",
    [
        "\nNo function fits." + EOS,
        "\n<think>" + call(),
        call().replace(EOS, "\n</think>" + EOS),
        call("Lima " * 600),
        EOS,
        call().replace("}}", ""),
        "<tool_call>I cannot do that" + EOS,
        '{"error": "no tool fits"}' + EOS,
        call().replace(EOS, " It is 25 degrees." + EOS),
    ],
    ids=["prose", "thinks", "marker", "long", "empty", "broken", "refuses", "object", "made up"],
)
async def test_only_a_whole_call_is_kept_however_sure_the_model_is(text):
    assert (await run(drafting(text), for_a_call())).text == FULL_RUN


async def test_a_draft_that_does_not_fit_in_max_tokens_is_not_kept():
    received = await run(drafting(), for_a_call(DRAFT | {"answer_reserve": 0}, max_tokens=12))
    assert received.token_ids == encode(FULL_RUN)[:12]


@pytest.mark.parametrize("stop", ["Quito", "\n\n<"])
async def test_a_draft_that_a_stop_string_would_cut_is_not_kept(stop):
    assert (await run(drafting(), for_a_call(stop=[stop]))).text == FULL_RUN


async def test_thinking_that_goes_on_until_the_draft_starts_counts_as_discarded():
    class SlowToStart(ScriptedSource):
        async def _script(self, request):
            await turns(30 * TURNS_PER_STEP * is_draft(request))
            return await super()._script(request)

    received = await run(SlowToStart(FULL_RUN, draft=(call(), SURE)), for_a_call())
    assert received.report.reason == "draft"
    assert received.report.discarded_tokens >= 30


async def test_a_grammar_that_covers_the_thinking_sees_it_open_after_a_draft():
    grammar = "start: body\nbody: think? content\ncontent: (/(.|\\n)+/)+\n"
    source = drafting(probability=0.2)
    await run(source, for_a_call(structured_outputs=StructuredOutputsParams(grammar=grammar)))
    _, thinking = source.in_lane(Lane.TAKEOVER)
    assert decode(thinking.core.prompt_token_ids) == chat_prompt()


async def test_a_guess_that_is_late_holds_the_thinking_back_no_longer_than_a_draft_would():
    source = drafting(reply=lambda _: asyncio.sleep(60))
    request = replace(asking_for(Task("short"), DRAFT), deadline=time.time() - 1)
    assert (await run(source, request)).report.reason == "deadline"


async def test_a_model_that_does_not_think_is_left_alone():
    source = drafting(output=call().lstrip())
    assert (await run(source, for_a_call())).text == source.output
    assert len(source.requests) == 1


@pytest.mark.parametrize(
    ("guess", "solution", "is_kept", "is_written"),
    [
        (("{42}\n", SURE), SOLUTION, True, True),
        (("{42}\n", SURE), SOLUTION.replace("42", "43"), False, True),
        (("{42}\n", 0.3), SOLUTION, False, False),
    ],
    ids=["agrees", "disagrees", "an unsure guess"],
)
async def test_a_short_answer_must_match_a_sure_guess(guess, solution, is_kept, is_written):
    source = drafting(solution, 0.5, THINKING + "</think>" + SOLUTION, reply=lambda _: guess)
    received = await run(source, asking_for(Task("short"), DRAFT))
    assert received.text == (EMPTY_BLOCK + solution if is_kept else source.output)
    assert any(map(is_draft, source.requests)) is is_written


async def test_an_audited_request_thinks_in_full_and_reports_its_draft():
    request = for_a_call()
    request = replace(request, adaptive=replace(request.adaptive, audit=AuditPlan("rule", None)))
    received = await run(drafting(), request)
    assert received.text == FULL_RUN
    assert "Quito" in received.report.draft.answer


class Faulty(ScriptedSource):
    """Its draft raises `fault`, or hangs if there is none."""

    fault = None

    async def _script(self, request):
        if is_draft(request):
            raise self.fault or await asyncio.Future()
        return await super()._script(request)


async def test_the_model_thinks_if_the_drafts_engine_is_lost():
    source = Faulty(FULL_RUN)
    source.fault = GenerationFailed("The replica was lost.")
    assert (await run(source, for_a_call())).text == FULL_RUN


async def test_a_draft_that_crashes_engines_fails_its_request():
    source = Faulty(FULL_RUN)
    source.fault = GenerationFailed("It crashed two engines.", "fatal")
    with pytest.raises(GenerationFailed, match="crashed"):
        await run(source, for_a_call())
    assert is_draft(source.requests[-1])


async def test_the_model_thinks_if_the_draft_is_late():
    received = await run(Faulty(FULL_RUN), for_a_call(), probe_timeout_s=0.01)
    assert received.text == FULL_RUN


async def test_no_draft_is_tried_once_the_deadline_has_passed():
    source = drafting()
    await run(source, replace(for_a_call(), deadline=time.time() - 1))
    assert not any(map(is_draft, source.requests))


async def test_a_client_that_hangs_up_during_the_draft_leaves_nothing_running():
    source = Faulty(FULL_RUN)
    running = asyncio.create_task(loop_over(source).generate(for_a_call(), pytest.fail))
    while len(source.open) < 2:
        await turns(1)
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    assert not source.open


@pytest.mark.parametrize(
    "sampling",
    [
        {"min_tokens": 100},
        {"ignore_eos": True},
        {"extra_args": {"kv_transfer_params": {"do_remote_decode": True}}},
    ],
)
async def test_a_request_whose_end_matters_to_someone_gets_no_draft(sampling):
    assert (await run(drafting(), for_a_call(**sampling))).text == FULL_RUN


async def test_a_stream_that_has_begun_gets_no_draft_after_a_failover():
    source = drafting(output=FULL_RUN.removeprefix("<think>"))
    await run(source, replace(for_a_call(), progress=LoopProgress(encode("<think>"), [])))
    assert not any(map(is_draft, source.requests))


@pytest.mark.parametrize(
    ("body", "drafts"),
    [
        ({}, True),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "medium"}, True),
        ({"reasoning_effort": "high"}, False),
        ({"reasoning_effort": "xhigh"}, False),
        ({"chat_template_kwargs": {"reasoning_effort": "high"}}, False),
        ({"thinking_token_budget": 2000}, False),
        ({"adaptive_compute": {"draft_first": False}}, False),
        ({"adaptive_compute": {"effort": "light"}}, False),
        ({"adaptive_compute": {"effort": "light", "draft_first": True}}, True),
        ({"adaptive_compute": {"draft_first": True}, "reasoning_effort": "high"}, False),
        ({"adaptive_compute": {"kind": "open"}}, False),
    ],
)
def test_a_draft_never_overrides_a_client_that_asks_for_thought(body, drafts):
    settings = AdaptiveSettings(enabled=True, draft_first=True)
    options = resolve(settings, body, MODEL, True, Task("tool_call"))
    assert (options.draft_threshold is not None) is drafts


def test_declining_a_draft_leaves_the_operators_limit_in_force():
    body = {"adaptive_compute": {"draft_first": False}}
    assert not sets_own_rule(body)
    assert resolve(AdaptiveSettings(enabled=False), body, MODEL, True) is None
    assert not resolve(AdaptiveSettings(enabled=True), body, MODEL, True, Task("json")).may_settle


@pytest.mark.parametrize(
    ("server", "kind", "may_settle"),
    [
        ({}, "short", True),
        ({}, "json", False),
        ({"settle_json": True}, "json", True),
        ({"max_changed": 0.05}, "short", False),
        ({"audit_share": 1}, "short", False),
    ],
)
def test_asking_for_a_draft_leaves_the_other_exits_to_the_server(server, kind, may_settle):
    policy = TenantPolicy(AdaptiveSettings(enabled=True, **server), SERVED, Ledger(""))
    options = policy.options_for({"adaptive_compute": {"draft_first": True}}, Task(kind), 0, 0)
    assert (options.draft_threshold, options.audit) == (DRAFT_THRESHOLD, None)
    assert options.may_settle is may_settle
