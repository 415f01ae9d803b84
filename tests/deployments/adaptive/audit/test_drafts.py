"""When the audit turns drafts on and off, and what it says of them."""

import math
from dataclasses import replace

import numpy as np
import pytest

from cluster.messages import Draft, LoopReport, Probe
from deployments.adaptive.audit.allowance import allowance
from deployments.adaptive.audit.draft_choice import DraftTerms, calibrate
from deployments.adaptive.audit.draft_scoring import outcome_of
from deployments.adaptive.audit.ledger import Ledger
from deployments.adaptive.audit.scoring import FullRun, audit_of
from deployments.adaptive.audit.thresholds import THRESHOLDS, draft_level_of, level_of
from deployments.adaptive.config import AdaptiveSettings, options_for
from deployments.adaptive.drafts import DRAFT_THRESHOLDS
from deployments.adaptive.presets import DRAFT_THRESHOLD
from deployments.adaptive.reading.task import Task
from deployments.controller.autopilot.config import AutopilotSettings
from deployments.controller.early_exit.service import SharedLedger
from deployments.gateway.tenants.config import Tenant
from tests.cluster.stand_ins import eventually
from tests.deployments.adaptive.audit.audits import PLAN, tally_of
from tests.deployments.adaptive.audit.test_audit import in_shadow, live
from tests.deployments.adaptive.audit.test_report import told
from tests.deployments.adaptive.scripted import run
from tests.deployments.adaptive.test_drafter import FULL_RUN, drafting, for_a_call, unsure_of
from tests.deployments.adaptive.test_whole_answers import asking_for, call, source_whose_probes_say
from tests.deployments.controller.test_early_exit import cluster as cluster

LIMIT = 0.05
STRICTEST, LOOSEST = DRAFT_THRESHOLDS[0], DRAFT_THRESHOLDS[-1]
BARELY = (LOOSEST + DRAFT_THRESHOLDS[-2]) / 2
"""Only the loosest threshold keeps a draft that is this sure."""
CALL = Task("tool_call")


def draft(answer="7", sure=1.0, length=40):
    """If kept it costs 47: its own tokens, 4 before them, and 3 of prefill."""
    return Draft((sure,) * length, answer, prefill=3, lead=4, restart=2)


def audited(tried, probes=(), kind="tool_call", tokens=400, answer="7"):
    """A run that ends in `answer`. Each probe is a position, an answer, and the odds of it."""
    options = options_for(AdaptiveSettings(method="logprob"), "")
    asked = [Probe(at, 2, "", said, (0, math.log(sure))) for at, said, sure in probes]
    full = FullRun(asked, tokens - 40, tokens, answer, draft=tried)
    return audit_of(full, replace(options, kind=kind, audit=PLAN))


RIGHT, WRONG = audited(draft()), audited(draft("1"))
UNSURE = audited(draft("", sure=0.1, length=1))
THOUGHTLESS = audited(None, tokens=40)


def chosen(audits, must_pay=True):
    return calibrate(tally_of(audits).recent, LIMIT, DraftTerms(must_pay))


class TestWhatAnAuditForetells:
    @pytest.mark.parametrize("tokens_per_delta", [1, 4])
    async def test_all_that_a_kept_draft_makes_the_engine_compute(self, tokens_per_delta):
        script = {"prefill": lambda request: 9, "tokens_per_delta": tokens_per_delta}
        full = await run(drafting(call(), **script), in_shadow("tool_call"))
        real = await run(drafting(call(), **script), for_a_call())
        assert (full.text, real.report.reason) == (FULL_RUN, "draft")
        generated = len(real.token_ids) + real.report.discarded_tokens
        outcome = outcome_of(full.report.audit, 0.995, DRAFT_THRESHOLD)
        assert outcome == ("draft", generated, generated + 9, False, True)

    @pytest.mark.parametrize("seed", [None, 1])
    async def test_all_that_one_that_is_thrown_away_costs(self, seed):
        odds = [BARELY if each < 1 / 2 else each for each in unsure_of("city", call("Quito"))]
        script = {"probability": odds, "prefill": lambda request: 9}
        full = await run(drafting(**script), in_shadow("tool_call", seed=seed))
        unprobed = {"draft_first": True, "settle_tool_calls": False}
        real = (await run(drafting(**script), for_a_call(unprobed, seed=seed))).report
        audit = full.report.audit
        wasted = outcome_of(audit, None, DRAFT_THRESHOLD).computed - audit.tokens
        assert wasted == real.discarded_tokens + real.prefill_tokens > 18
        assert outcome_of(audit, None, LOOSEST)[::3] == ("draft", True)

    async def test_exits_at_probes_do_not_pay_for_the_audits_draft(self):
        request, source = in_shadow("tool_call"), source_whose_probes_say(call())
        source.prefill = lambda request: 9
        plain = replace(request, adaptive=replace(request.adaptive, draft_threshold=None))
        with_draft, without = [(await run(source, each)).report for each in (request, plain)]
        assert with_draft.audit.computed == without.audit.computed
        cost = with_draft.discarded_tokens + with_draft.prefill_tokens - without.prefill_tokens
        assert with_draft.audit.overhead - without.audit.overhead == cost > 18

    @pytest.mark.parametrize("sampling", [{}, {"min_tokens": 1}], ids=["delivered", "rewritten"])
    async def test_what_a_call_that_settles_costs(self, sampling):
        source = source_whose_probes_say(call())
        source.prefill = lambda request: 9
        audit = (await run(source, in_shadow("tool_call", **sampling))).report.audit
        real = await run(source, asking_for(CALL, **sampling))
        report = real.report
        generated = len(real.token_ids) + report.probe_tokens + report.discarded_tokens
        expected = pytest.approx(generated + report.prefill_tokens, abs=2)
        assert outcome_of(audit, 0.995, None).computed == expected

    def test_an_unsure_guess_drops_no_thinking(self):
        guessed = Draft((1, 1, BARELY) + (BARELY,) * 50, "7", 8, dropped=6, lead=4, restart=2)
        audit = audited(guessed, kind="short")
        assert outcome_of(audit, None, STRICTEST).spent == 400 + 3
        assert outcome_of(audit, None, LOOSEST).spent == 3 + 6 + 4 + 50

    def test_the_sums_agree_with_each_audits_outcome(self):
        settles = [(100, "1", 0.96), (200, "7", 1)]
        tried = None, draft(), draft("1", BARELY), draft("", 0.1, 1)
        audits = [audited(each, probes, "short") for each in tried for probes in ([], settles)]
        tally = tally_of(audits)
        for threshold, for_drafts in np.ndindex(2, 2):
            thresholds = (0.95, 0.999)[threshold], (STRICTEST, LOOSEST)[for_drafts]
            outcomes = [outcome_of(each, *thresholds) for each in audits]
            level, draft_level = level_of(thresholds[0]), draft_level_of(thresholds[1])
            cell, rows = (
                tally.cell(level, draft_level),
                tally.recent.with_drafts(draft_level).latest,
            )
            assert cell.compute_saved == sum(400 - each.computed for each in outcomes)
            assert cell.changed + cell.drafts_changed == sum(each.is_changed for each in outcomes)
            assert rows["computed"][:, level].tolist() == [each.computed for each in outcomes]
            assert rows["changed"][:, level].tolist() == [each.is_changed for each in outcomes]


class TestTheChoice:
    def test_drafts_are_on_once_enough_are_shown_to_be_right(self):
        assert chosen([RIGHT] * 44).why_no_drafts == "too_few_audits"
        assert chosen([RIGHT] * 45).draft_threshold == STRICTEST

    def test_the_threshold_stops_short_of_the_drafts_that_are_wrong(self):
        doubtful = [audited(draft(answer, BARELY)) for answer in "17"]
        assert chosen([RIGHT, RIGHT, doubtful[1]] * 50).draft_threshold == LOOSEST
        assert chosen([RIGHT, RIGHT, *doubtful] * 50).draft_threshold == STRICTEST

    @pytest.mark.parametrize("other", [THOUGHTLESS, audited(Draft((0.1,)), kind="short")])
    def test_requests_that_could_keep_no_draft_do_not_hide_the_changes(self, other):
        assert (
            chosen(([RIGHT] * 9 + [WRONG] + [other] * 30) * 20).why_no_drafts == "changes_answers"
        )

    def test_they_are_off_if_most_are_thrown_away_unless_the_settings_ask_for_them(self):
        audits = [RIGHT, UNSURE, UNSURE, UNSURE] * 60
        assert chosen(audits).why_no_drafts == "thrown_away"
        assert chosen(audits, must_pay=False).draft_threshold == STRICTEST
        assert chosen([WRONG] * 200, must_pay=False).draft_threshold is None

    def test_they_must_save_more_than_the_threshold_in_force_does(self):
        long_draft = draft(length=200)
        assert chosen([audited(long_draft, kind="short")] * 100).draft_threshold
        found = chosen([audited(long_draft, [(100, "7", 1)], "short")] * 100)
        assert (found.threshold, found.why_no_drafts) == (THRESHOLDS[0], "saves_nothing")

    def test_a_saving_that_may_be_luck_does_not_turn_them_on(self):
        lucky, costly = audited(draft(), tokens=6000), audited(draft(length=100), tokens=40)
        assert 6000 - 47 > 60 * (107 - 40)
        assert chosen([lucky] + [costly] * 60).why_no_drafts == "saves_nothing"

    def test_drafts_and_exits_at_probes_share_the_limit(self):
        """Each alone changes 3% of the answers, and never the same ones."""
        guess, result = (100, "7", 0.96), (300, "7", 0.9992)
        audits = [audited(draft(), [guess, result], "short")] * 47
        audits += [audited(draft("1"), [guess, result], "short")] * 3
        audits += [audited(Draft((0.1,)), [guess, result], "short")] * 47
        audits += [audited(Draft((0.1,)), [(100, "1", 0.96), result], "short")] * 3
        audits = [audits[each] for each in np.random.default_rng(0).permutation(1000) % 100]
        tally = tally_of(audits)
        assert calibrate(tally.recent, 0.08, None).threshold == 0.95
        assert calibrate(tally.recent, 0.08, DraftTerms())[:2] == (0.95, STRICTEST)

        audits = [replace(each, draft=keepable(each.draft)) for each in audits]
        ledger = Ledger(PLAN.rule, {"short": tally_of(audits)})
        settings = AdaptiveSettings(max_changed=LIMIT, draft_first=True)
        found = calibrate(ledger.of("short").recent, LIMIT, DraftTerms(must_pay=False))
        assert found[:2] == (0.9991, STRICTEST)

        def deepest(settings, limit):
            autopilot = AutopilotSettings(max_effort="heavy", max_changed=limit)
            return min(allowance(ledger, settings, "", autopilot).confidences, default=1)

        assert deepest(settings, 0.06) > 0.96 > deepest(settings, 0.08)
        assert deepest(AdaptiveSettings(max_changed=0.01, draft_first=False), 0.06) < 0.96

    def test_no_threshold_is_on_whose_probes_cost_more_than_its_exits_save(self):
        exits = audited(None, [(300, "7", 1)], "short")
        probed_in_vain = audited(None, [(at, "", 0.1) for at in range(10, 310, 10)], "short")
        assert chosen([exits] * 100).threshold
        found = chosen([exits, probed_in_vain] * 100)
        assert (found.threshold, found.is_conclusive) == (None, True)


def keepable(scored):
    """The loosest threshold keeps it, though at no gain."""
    if scored.kept[-1]:
        return scored
    costs = (*scored.computed[:-1], 4000)
    return replace(scored, kept=(*scored.kept[:-1], True), spent=costs, computed=costs)


class TestWhoDrafts:
    async def with_evidence(self, audits=(RIGHT,) * 60, **settings):
        loop, ledger = live(**{"audit_share": 0} | settings), Ledger(PLAN.rule)
        for audit in audits:
            ledger.add(audit)
        await loop.use_ledger(SharedLedger(ledger, 1))
        return loop

    @pytest.mark.parametrize(
        ("settings", "body", "expected"),
        [
            ({}, {}, None),
            ({"draft_first": True}, {}, DRAFT_THRESHOLD),
            ({"max_changed": LIMIT}, {}, STRICTEST),
            ({"max_changed": LIMIT}, {"reasoning_effort": "low"}, STRICTEST),
            ({"max_changed": LIMIT}, {"reasoning_effort": "high"}, None),
            ({"max_changed": LIMIT}, {"thinking_token_budget": 500}, None),
            ({"max_changed": LIMIT}, {"adaptive_compute": {"draft_first": False}}, None),
            ({"max_changed": LIMIT}, {"adaptive_compute": {"effort": "light"}}, None),
            ({"max_changed": LIMIT, "draft_first": False}, {}, None),
            ({"max_changed": LIMIT, "settle_tool_calls": False}, {}, None),
            (
                {"max_changed": LIMIT, "settle_tool_calls": False, "draft_first": True},
                {},
                STRICTEST,
            ),
            ({"max_changed": 0.001, "draft_first": True}, {}, None),
            ({"max_changed": 0.001}, {"adaptive_compute": {"draft_first": True}}, DRAFT_THRESHOLD),
        ],
    )
    async def test_a_served_request(self, settings, body, expected):
        loop = await self.with_evidence(**settings)
        assert loop.options_for(body, CALL).draft_threshold == expected

    async def test_a_long_warm_up_tries_few_drafts_once_they_have_failed(self):
        loop = await self.with_evidence([UNSURE] * 200, max_changed=LIMIT, audit_share=0.05)
        loop._random.seed(0)
        requests = [loop.options_for({}, CALL) for _ in range(1000)]
        assert all(each.audit for each in requests)
        assert sum(bool(each.draft_threshold) for each in requests) == pytest.approx(50, abs=20)

    async def test_evidence_counts_only_for_its_own_kind_and_tenant(self):
        loop = await self.with_evidence(max_changed=LIMIT)
        assert loop.options_for({}, Task("json")).draft_threshold is None
        assert loop.options_for({}, CALL, Tenant("other")).draft_threshold is None

    @pytest.mark.parametrize(
        ("settings", "body", "kind", "tries"),
        [
            ({"audit_share": 1}, {}, "json", True),
            ({"max_changed": LIMIT}, {}, "short", True),
            ({"audit_share": 0.9999999}, {}, "json", False),
            ({"audit_share": 0.9999999, "draft_first": True}, {}, "json", True),
            ({"audit_share": 1}, {}, "open", False),
            ({"audit_share": 1}, {"thinking_token_budget": 500}, "json", False),
            ({"audit_share": 1, "draft_first": False}, {}, "json", False),
            ({"audit_share": 1, "settle_json": False}, {}, "json", False),
            ({"audit_share": 1, "method": "logprob"}, {}, "short", False),
        ],
    )
    def test_an_audited_request(self, settings, body, kind, tries):
        options = live(**settings).options_for(body, Task(kind))
        assert options.audit
        assert options.draft_threshold == (LOOSEST if tries else None)


async def drafts_of(cluster):
    return (await cluster.state())["audit"]["kinds"]["tool_call"]["drafts"]


async def with_drafts_on(cluster):
    """A Gateway, and a function that serves requests there. Two in 200 drafts are wrong."""
    await cluster.patch(enabled=True, max_changed=LIMIT, audit_share=0)
    cluster.finish("a", 2, WRONG)
    cluster.finish("a", 198, RIGHT)
    await cluster.state()
    gateway = cluster.gateways["b"]
    await eventually(lambda: gateway.options_for({}, CALL).draft_threshold)
    options = gateway.options_for({}, CALL)

    def serve(kept, thrown_away, options=options):
        for _ in range(kept):
            report = LoopReport(reason="draft", draft=draft(), prefill_tokens=3)
            gateway.count(options, report, 44, 8000)
        for _ in range(thrown_away):
            report = LoopReport(draft=draft("", 0.1, 10), discarded_tokens=10, prefill_tokens=5)
            gateway.count(options, report, 400, 8000)

    return gateway, serve


async def test_served_drafts_are_counted_with_what_they_saved_and_wasted(cluster):
    gateway, serve = await with_drafts_on(cluster)
    serve(kept=100, thrown_away=20)
    audit = (await cluster.state())["audit"]
    assert audit["reasons"]["draft"] == {"exits": 100, "changed": 1}
    assert audit["served"]["tokens_avoided"] == 100 * (400 - 44) - 20 * 10
    assert audit["served"]["compute_avoided"] == 100 * (400 - 47) - 20 * 15
    assert (audit["changed"], audit["tokens_saved"]) == (2, 1 - 44 / 400)
    assert audit["compute_saved"] == (400 - 47) / 400
    text = await told(cluster)
    assert f"Tool calls: drafts are on, and kept above {STRICTEST}." in text
    assert "Outside audits, 100 were kept and 20 thrown away." in text

    def series(name, **labels):
        return gateway.series.registry.get_sample_value(f"thinkserve_adaptive_{name}", labels)

    assert series("drafts_total", kind="tool_call", result="thrown_away") == 20
    assert series("draft_threshold", kind="tool_call") == STRICTEST
    assert series("estimated_changes_total", reason="draft") == pytest.approx(1)


async def test_served_drafts_turn_themselves_off_until_new_audits_show_that_they_pay(cluster):
    gateway, serve = await with_drafts_on(cluster)
    serve(kept=5000, thrown_away=0)
    await cluster.state()
    serve(kept=20, thrown_away=20)
    consenting = gateway.options_for({"adaptive_compute": {"draft_first": True}}, CALL)
    serve(kept=0, thrown_away=100, options=consenting)
    assert (await drafts_of(cluster))["threshold"] == STRICTEST

    serve(kept=2, thrown_away=38)
    assert (await drafts_of(cluster))["off_because"] == "thrown_away"
    assert "drafts are off, as too many have lately been thrown away" in await told(cluster)
    await eventually(lambda: gateway.options_for({}, CALL).draft_threshold is None)
    cluster.finish("a", 10, RIGHT)
    assert (await drafts_of(cluster))["threshold"] is None
    cluster.finish("a", 20, RIGHT)
    assert (await drafts_of(cluster))["threshold"] == STRICTEST


async def test_a_few_audits_show_that_drafts_have_turned_wrong(cluster):
    _, serve = await with_drafts_on(cluster)
    serve(kept=100, thrown_away=0)
    cluster.finish("a", 5, replace(WRONG, plan=replace(PLAN, draft_threshold=STRICTEST)))
    assert (await drafts_of(cluster))["off_because"] == "changes_answers"
    assert (await cluster.state())["audit"]["reasons"]["draft"]["changed"] == 100


async def test_shadow_mode_offers_drafts_and_previews_them_under_a_limit(cluster):
    await cluster.patch(enabled=True, audit_share=1)
    cluster.finish("a", 200, RIGHT)
    text = await told(cluster)
    assert "drafts would be off, as only max_changed lets the audit turn them on" in text
    assert f"Best: tool calls keep a draft above {STRICTEST}, which saves 88%" in text
    audit = (await cluster.patch(max_changed=LIMIT)).json()["audit"]
    assert (audit["is_preview"], audit["reasons"]["draft"]["exits"]) == (True, 200)


async def test_nothing_mentions_drafts_where_none_was_tried(cluster):
    await cluster.patch(enabled=True, max_changed=LIMIT, draft_first=False)
    cluster.finish("a", 200, audited(None, [(100, "7", 1)], "short"))
    (gateway := cluster.gateways["a"]).count(gateway.options_for({}, CALL), LoopReport(), 9, 99)
    assert "draft" not in str((await cluster.state())["audit"])
    assert "draft" not in (await told(cluster)).replace("draft_first", "")
    samples = [sample for each in gateway.series.registry.collect() for sample in each.samples]
    assert "draft" not in str(samples)


async def test_the_totals_of_tenants_have_their_drafts(cluster):
    await cluster.patch(enabled=True, max_changed=LIMIT)
    cluster.finish("a", 200, RIGHT, Tenant("good"))
    cluster.finish("a", 200, WRONG, Tenant("bad"))
    state = await cluster.state()
    total = state["audit"]["kinds"]["tool_call"]
    assert (total["changed"], total["compute_saved"]) == (0, (400 - 47) / 800)
    assert total["drafts"]["sweep"][0]["changed"] == 200
    bad = state["tenants"]["bad"]["audit"]["kinds"]["tool_call"]["drafts"]
    assert bad["off_because"] == "changes_answers"
