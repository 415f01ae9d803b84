"""From a request's options, through the loop, to the counts that a Gateway keeps."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from cluster.messages import LoopProgress, Versioned
from deployments.adaptive.audit.ledger import Ledger, Tally
from deployments.adaptive.audit.thresholds import level_of
from deployments.adaptive.config import AdaptiveSettings
from deployments.adaptive.reading.kind_questions import QUESTIONS
from deployments.adaptive.reading.task import Task
from deployments.adaptive.vocabulary import Markers
from deployments.controller.early_exit.service import SharedLedger
from deployments.gateway.early_exit.live_loop import LiveLoop
from tests.deployments.adaptive.audit.audits import PLAN, SERVED, made_up_audit, scored
from tests.deployments.adaptive.scripted import (
    EOS,
    ScriptedSource,
    encode,
    loop_over,
    make_request,
    receive,
    run,
)
from tests.deployments.adaptive.test_kind_asker import OPEN, PLAIN, Model, request_for
from tests.deployments.adaptive.test_loop import (
    CUT_RUN,
    GUESS,
    SOLUTION,
    THINKING,
    never,
    once_solved,
)
from tests.deployments.adaptive.test_whole_answers import call, source_whose_probes_say

USUAL = level_of(0.995)


def live(**settings):
    return LiveLoop(AdaptiveSettings(enabled=True, **settings), SERVED)


def in_shadow(kind="short", **sampling):
    options = live(audit_share=1).options_for({}, Task(kind))
    return replace(make_request(**sampling), adaptive=options)


async def test_json_is_compared_after_a_marker_of_several_tokens():
    reply = THINKING.replace("<think>", "<mull>") + '</mull>{"a": 1}' + EOS
    markers = Markers("<mull>", "</mull>", "</mull>")
    received = await run(ScriptedSource(reply), in_shadow("json"), markers=markers)
    assert received.text == reply
    assert received.report.audit.changed is not None


def ending_in(answer):
    return f"{THINKING}</think>\n{answer}{EOS}"


@pytest.mark.parametrize(
    ("answer", "changed"),
    [("It is \\boxed{42.0}.", False), ("It is \\boxed{43}.", True), ("It is about 42.", None)],
)
async def test_the_client_gets_the_full_reply_and_the_answers_are_compared(answer, changed):
    received = await run(ScriptedSource(ending_in(answer), once_solved), in_shadow())
    audit = received.report.audit
    assert (received.text, received.report.exit) == (ending_in(answer), "natural")
    assert (audit.changed and audit.changed[USUAL]) is changed
    assert b"42" not in pickle.dumps(replace(audit, plan=None))


async def test_each_threshold_is_charged_what_its_exit_would_have_cost():
    whole = ending_in("\\boxed{42}")
    audited = await run(ScriptedSource(whole, once_solved), in_shadow())
    exited = (await run(ScriptedSource(whole, once_solved))).report
    audit, cut = audited.report.audit, len(encode(f"<think>\n{GUESS}{SOLUTION}"))
    answer_tokens = len(encode(whole)) - len(encode(THINKING))
    dropped = exited.last_probe.cost + 8
    assert audit.spent[USUAL] == cut + exited.probe_tokens + dropped + answer_tokens
    assert (audit.exits[0], audit.spent[0]) == (False, audit.tokens + audited.report.probe_tokens)


async def test_an_audit_foretells_all_that_a_real_exit_makes_the_engine_compute():
    """Each probe is slow, so the thinking runs on for 40 tokens, which an exit drops."""
    whole, sources = ending_in("\\boxed{42}"), []
    for _ in range(2):
        answer = whole.partition("</think>")[2]
        sources.append(ScriptedSource(whole, once_solved, answer, probe_delay=40))
        sources[-1].prefill = lambda request: 25
    audited, exited = await run(sources[0], in_shadow()), await run(sources[1])
    audit, report = audited.report.audit, exited.report

    prefilled = [25 * (len(source.requests) - 1) for source in sources]
    prefilled[0] -= 25  # The audit also guessed at a draft, which no exit at a probe pays for.
    generated = len(exited.token_ids) + report.probe_tokens + report.discarded_tokens
    assert report.discarded_tokens > 40
    assert audit.computed[USUAL] == pytest.approx(generated + prefilled[1], abs=3)
    assert audit.computed[0] == audit.tokens + audited.report.probe_tokens + prefilled[0]


@pytest.mark.parametrize("message", [PLAIN, OPEN])
async def test_every_threshold_is_charged_the_questions_about_the_kind(message):
    request = request_for(message)
    request = replace(request, adaptive=replace(request.adaptive, audit=PLAN))
    report = (await receive(loop_over(Model()), request)).report
    audit, questions = report.audit, 30 * len(QUESTIONS)
    assert set(np.subtract(audit.computed, audit.spent)) == {questions}
    assert audit.overhead == questions + report.probe_tokens


async def test_in_shadow_mode_no_rule_cuts_a_reply_and_one_that_runs_out_is_uncomparable():
    looping = THINKING + "Is it 41? No, it is not. " * 200
    received = await run(ScriptedSource(looping, once_solved), in_shadow(max_tokens=1500))
    assert received.token_ids == encode(looping)[:1500]
    assert received.report.audit.changed is None


async def test_outside_shadow_mode_an_audited_request_is_rescued_but_not_compared():
    request = replace(
        make_request(max_tokens=100), adaptive=live(max_changed=0.1).options_for({}, Task())
    )
    received = await run(ScriptedSource(THINKING, never, "\\boxed{42}" + EOS), request)
    assert received.report.reason == "max_tokens"
    assert (received.report.audit.changed, received.report.audit.is_lost) == (None, True)


LOOPING = THINKING + "Is it 41? No, it is not. " * 40


@pytest.mark.parametrize(
    ("output", "fields", "reason", "changed"),
    [
        (THINKING, {"max_tokens": 200}, "max_tokens", 0),
        (THINKING + EOS, {}, "unclosed", 0),
        (f"{LOOPING}</think>\\boxed{{43}}{EOS}", {}, "loop", 1),
        (f"{LOOPING}</think>\\boxed{{42}}{EOS}", {}, "loop", 0),
        (ending_in("\\boxed{42}"), {"deadline": 1}, "deadline", 1),
    ],
    ids=["max_tokens", "unclosed", "a loop that ends well", "a loop that adds nothing", "deadline"],
)
async def test_shadow_mode_previews_each_cutoff_and_takes_none(output, fields, reason, changed):
    max_tokens = fields.get("max_tokens", 8000)
    request = replace(in_shadow(max_tokens=max_tokens), deadline=fields.get("deadline"))
    received = await run(ScriptedSource(output, once_solved), request)
    assert received.token_ids == encode(output)[:max_tokens]
    previewed, effect = received.report.audit.cutoff
    assert (previewed, effect.changed) == (reason, changed)


async def test_a_reply_that_fits_previews_no_rescue_and_no_exit_within_its_reserve():
    whole = ending_in("\\boxed{42}")
    request = in_shadow(max_tokens=len(encode(whole)))
    request = replace(request, adaptive=replace(request.adaptive, answer_reserve=10_000))
    audit = (await run(ScriptedSource(whole, once_solved), request)).report.audit
    exited = await run(ScriptedSource(whole, once_solved), make_request(max_tokens=audit.tokens))
    assert (audit.cutoff, audit.exits[USUAL]) == (None, exited.report.exit == "early")


@pytest.mark.parametrize(("city", "changed"), [("Lima", False), ("Quito", True)])
async def test_calls_are_compared_by_name_and_arguments(city, changed):
    received = await run(source_whose_probes_say(call(city)), in_shadow("tool_call"))
    assert received.report.audit.exits[USUAL]
    assert received.report.audit.changed[USUAL] is changed


async def test_an_audit_that_moves_to_another_replica_counts_the_same():
    whole = ending_in("\\boxed{43}")
    unmoved = await run(ScriptedSource(whole, once_solved), in_shadow())
    before = unmoved.deltas[: len(encode(CUT_RUN)) + 20]
    sent = [token for delta in before for token in delta.output.new_token_ids]
    progress = LoopProgress(sent, [delta.report for delta in before if delta.report])
    rest = ScriptedSource(whole, once_solved)
    rest.encode = lambda text: encode(text)[len(sent) if text == whole else 0 :]
    moved = await run(rest, replace(in_shadow(), progress=progress))
    assert moved.report.audit == unmoved.report.audit


class TestWhoIsAudited:
    def test_the_share_of_requests_that_was_asked_for(self):
        loop = live(audit_share=0.2)
        loop._random.seed(0)
        audited = [loop.options_for({}, Task()).audit is not None for _ in range(2000)]
        assert np.mean(audited) == pytest.approx(0.2, abs=0.03)

    @pytest.mark.parametrize(
        ("body", "is_audited"),
        [
            ({"adaptive_compute": True}, True),
            ({"adaptive_compute": {"answer_reserve": 9}, "reasoning_effort": "medium"}, True),
            ({"adaptive_compute": {"kind": "short"}}, True),
            ({"adaptive_compute": {"threshold": 0.5}}, False),
            ({"adaptive_compute": {"effort": "light"}}, False),
            ({"dynasor": {}}, False),
        ],
    )
    def test_not_one_that_overrides_the_rule(self, body, is_audited):
        assert (live(audit_share=1).options_for(body, Task()).audit is not None) is is_audited

    @pytest.mark.parametrize("effort", ["low", "high"])
    def test_reasoning_effort_does_not_get_round_shadow_mode_or_the_limit(self, effort):
        body = {"reasoning_effort": effort}
        assert live(audit_share=1).options_for(body, Task()) is None
        assert not live(max_changed=0.05).options_for(body, Task()).may_settle


def test_nor_does_it_get_a_shorter_window_than_the_audit_has_scored():
    loop = live(max_changed=0.05, method="prompting")
    assert loop.options_for({"reasoning_effort": "low"}, Task()).window == 3


class TestMaxChanged:
    async def with_evidence(self, audits, **settings):
        loop = live(max_changed=0.05, audit_share=0, **settings)
        ledger = Ledger(SERVED.rule(AdaptiveSettings()))
        for _ in range(audits):
            ledger.add(scored([(200, "1", 0.975), (300, "7", 0.982), (900, "7", 1)], 1000))
        await loop.use_ledger(SharedLedger(ledger, 1))
        return loop

    async def test_nothing_settles_until_there_is_evidence_of_that_kind(self):
        assert not (await self.with_evidence(10)).options_for({}, Task()).may_settle
        loop = await self.with_evidence(100)
        short, json = (loop.options_for({}, Task(kind)) for kind in ("short", "json"))
        assert (short.may_settle, short.threshold, json.may_settle) == (True, 0.98, False)
        assert loop.options_for({"reasoning_effort": "high"}, Task()).threshold == 0.999

    async def test_evidence_for_another_rule_does_not_count(self):
        loop = await self.with_evidence(100)
        other = AdaptiveSettings(enabled=True, max_changed=0.05, audit_share=0, method="logprob")
        await loop.configure_loop(Versioned(1, other))
        assert not loop.options_for({}, Task()).may_settle

    def test_the_first_requests_are_all_audited(self):
        loop = live(max_changed=0.05)
        assert all(loop.options_for({}, Task()).audit for _ in range(20))


def test_the_interval_of_the_saving_covers_the_true_share_as_often_as_it_claims():
    random, covered = np.random.default_rng(0), 0
    for _ in range(100):
        tally = Tally()
        for tokens in random.integers(100, 5000, 60):
            tally.add(made_up_audit(tokens=tokens, saved=int(tokens * random.uniform(0, 0.6))))
        low, high = tally.tokens_saved(USUAL).interval
        covered += low < 0.3 < high
        assert high - low < 0.15
    assert covered >= 88
