"""Estimate what one real exit changed and saved, from the audits that would have taken it too."""

from functools import cache

import numpy as np

from cluster.messages import Effect, LoopOptions, LoopReport
from deployments.adaptive.audit.draft_scoring import compute_wasted, tokens_wasted, was_written
from deployments.adaptive.audit.ledger import Ledger
from deployments.adaptive.audit.policy import how_it_probes
from deployments.adaptive.audit.scoring import RESCUES
from deployments.adaptive.audit.served_drafts import DraftCounts
from deployments.adaptive.audit.thresholds import cap_index, column_of_cap, draft_level_of, level_of
from deployments.adaptive.schedule import tokens_to_confirm


class Estimates:
    """Estimates what each exit saved and changed. It is good for one ledger and its settings."""

    def __init__(self, ledger: Ledger, audited: LoopOptions) -> None:
        self._ledger, self._audited = ledger, audited
        self._outcomes = cache(lambda kind, *columns: ledger.of(kind).recent.outcomes(*columns))
        self._of_drafts = cache(lambda kind, at: ledger.of(kind).recent.outcomes_of_drafts(at))

    def effect_of(
        self, options: LoopOptions, report: LoopReport, delivered: int, max_tokens: int
    ) -> Effect | None:
        """The estimated effect of a choice's exit. None if it had none, or no audit is like it."""
        cost = report.probe_tokens + report.discarded_tokens
        most_saved = max_tokens - delivered - cost
        if report.reason in RESCUES:  # With the loop off, all but the answer was generated too.
            return Effect(0, report.closed_at - delivered + saved_with_no_exit(report))
        tally = self._ledger.kinds.get(report.kind or options.kind)
        if report.reason is None or tally is None:
            return None
        if report.reason == "draft":
            return self._of_a_draft(options, most_saved)
        if report.reason in ("settled", "load"):
            return self._at_a_probe(options, report, most_saved)
        if report.reason == "deadline":
            mean = tally.blind_cuts[cap_index(report.closed_at)].mean
        else:  # Thinking that loops is like no other, and only shadow mode lets it run on.
            mean = tally.cutoffs(report.reason, None).mean
        return mean and Effect(mean.changed, min(mean.saved - cost, most_saved))

    def _of_a_draft(self, options: LoopOptions, most_saved: int) -> Effect | None:
        level = draft_level_of(options.draft_threshold)
        if level is None or not (outcomes := self._of_drafts(options.kind, level)):
            return None
        changed, saved = outcomes
        return Effect(changed, float(np.minimum(saved, most_saved).mean()))

    def _at_a_probe(
        self, options: LoopOptions, report: LoopReport, most_saved: int
    ) -> Effect | None:
        # An effort of the autopilot's shortens the window too, which the audit does not score.
        has_other_window = options.method == "prompting" and report.threshold != options.threshold
        is_unlike = how_it_probes(options) != how_it_probes(self._audited)
        if is_unlike or (has_other_window and report.reason == "settled"):
            return None
        column, usual = level_of(report.threshold), None
        if report.reason == "load":
            if column is None or report.confidence <= (report.threshold or 1):
                column, usual = column_of_cap(report.closed_at), column
            elif options.may_settle:
                usual = level_of(options.threshold)
        draft = draft_level_of(options.draft_threshold) if report.draft else None
        if column is None or not (outcomes := self._outcomes(options.kind, column, usual, draft)):
            return None
        changed, saved = outcomes
        # A slow probe drops more tokens than the audit charged, and so does a draft before it.
        if probe := report.last_probe:
            saved = saved - max(0, report.discarded_tokens - tokens_to_confirm(probe))
        return Effect(changed, float(np.minimum(saved, most_saved).mean()))


def saved_with_no_exit(report: LoopReport) -> int:
    """Below 0: the generated tokens that probes and a draft that was thrown away have cost."""
    if report.reason is None:
        return -report.probe_tokens - report.discarded_tokens
    return -report.probe_tokens - (0 if report.reason == "draft" else tokens_wasted(report.draft))


def draft_counts(options: LoopOptions, report: LoopReport, effect: Effect | None) -> DraftCounts:
    """What came of one choice's draft. It counts nothing for an audit, or if none was tried."""
    draft, threshold = report.draft, options.draft_threshold
    if draft is None or threshold is None or options.audit:
        return DraftCounts()
    if report.reason == "draft":
        return DraftCounts(1, kept=1, saved=(effect.saved if effect else 0) - draft.prefill)
    cost = compute_wasted(draft)
    return DraftCounts(1, thrown_away=int(was_written(draft, options.kind, threshold)), saved=-cost)
