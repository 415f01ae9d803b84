"""How far the audit lets the autopilot cut the thinking of short answers."""

import numpy as np

from cluster.messages import Allowance, Effort
from deployments.adaptive.audit.calibration import (
    best_level,
    is_plainly_over,
    last_safe_column_of,
)
from deployments.adaptive.audit.draft_choice import loosest_level_beside
from deployments.adaptive.audit.ledger import Ledger, Tally
from deployments.adaptive.audit.policy import Policy
from deployments.adaptive.audit.recent import Recent
from deployments.adaptive.audit.thresholds import (
    CAPS,
    THRESHOLDS,
    column_of_cap,
    draft_level_of,
    level_of,
)
from deployments.adaptive.config import AdaptiveSettings, options_for
from deployments.adaptive.presets import preset_for
from deployments.controller.autopilot.config import AutopilotSettings
from deployments.controller.autopilot.ladder import LOWEST_CAP, efforts_up_to

_BEYOND_HEAVY = (0.9, 0.5)
"""A likely answer is a better one to stop at than whatever a cap would find."""


def allowance(
    ledger: Ledger, settings: AdaptiveSettings, model: str, autopilot: AutopilotSettings
) -> Allowance:
    """How far the autopilot may cut: the loosest safe confidence, and then the lowest safe cap."""
    limit, max_effort = autopilot.max_changed or settings.max_changed, autopilot.max_effort
    if max_effort is None:
        return Allowance(limit)
    tally, preset = ledger.of("short"), preset_for(model)
    policy, options = Policy(settings, ledger), options_for(settings, model)
    usual, draft = policy.threshold(options) or 1, draft_level_of(policy.draft_threshold(options))
    steps = [preset.threshold(settings.method, effort) for effort in efforts_up_to(max_effort)]
    uncut = _tokens(ledger, level_of(usual), None, draft)
    if limit is None:
        tokens = _tokens(ledger, level_of(min(usual, steps[-1])), None, draft)
        return Allowance(tokens_per_request=tokens, uncut_tokens_per_request=uncut)
    if tally.is_lopsided:
        return Allowance(limit)

    steps += _BEYOND_HEAVY if max_effort == "heavy" else ()
    # Drafts come first, and what they change is taken from the same limit.
    recent = tally.recent.with_drafts(draft)
    best = best_level(recent, loosest_level_beside(tally.recent, draft, limit))
    safe = 1 if best is None else THRESHOLDS[best]
    confidences = sorted({max(step, safe) for step in steps if max(step, safe) < usual})[::-1]
    level = level_of(min([usual, *confidences]))
    cap = _lowest_safe_cap(tally.recent.with_drafts(None), level, limit, max_effort)
    if cap is not None and draft is not None:
        beside_drafts = _lowest_safe_cap(recent, level, limit, max_effort)
        cap = beside_drafts and max(cap, beside_drafts)
    return Allowance(limit, tuple(confidences), cap, _tokens(ledger, level, cap, draft), uncut)


def _lowest_safe_cap(
    recent: Recent, level: int | None, limit: float, max_effort: Effort
) -> int | None:
    """The lowest cap that keeps changed answers within the limit.

    A cap must hold the limit over all requests, and not plainly pass it among those it reaches.
    Otherwise many short chains would hide that it ruins the long ones.
    """
    rows, caps, columns = recent.rows, [], []
    for cap in reversed([cap for cap in CAPS if cap >= LOWEST_CAP[max_effort]]):
        changed = recent.under_both("changed", column := column_of_cap(cap), level)
        reached = changed[rows["exits"][:, column] & ~rows["is_lost"]]
        if is_plainly_over(int(reached.sum()), len(reached), limit):
            break
        caps.append(cap)
        columns.append(changed)
    if not caps:
        return None
    last = last_safe_column_of(rows, np.column_stack(columns), limit, recent.correction.samples)
    if last is None:
        return None
    # A cap that has stopped no audited chain has changed none, but that is no evidence.
    is_tried = (recent.stops_first(column_of_cap(caps[last]), level) & rows["is_compared"]).any()
    return caps[last] if is_tried else None


def _tokens(ledger: Ledger, level: int | None, cap: int | None, draft: int | None) -> float | None:
    """The mean tokens computed for a request, with short answers cut at `level` and `cap`."""
    served, audited = ledger.served, sum(tally.requests for tally in ledger.kinds.values())
    if not audited:
        return (served.tokens + served.prefill) / served.requests if served.requests else None
    tokens = sum(tally.compute_saved(None).tokens for tally in ledger.kinds.values())
    return (tokens - _saved(ledger.of("short"), level, cap, draft)) / audited


def _saved(tally: Tally, level: int | None, cap: int | None, draft: int | None) -> float:
    """The compute saved on all audits. Only the latest show what a cap adds to a threshold."""
    saved = tally.compute_saved(level, draft).saved
    if cap is None:
        return saved
    column, recent = column_of_cap(cap), tally.recent.with_drafts(draft)
    rows = recent.rows
    without = rows["unprobed"] if level is None else recent.corrected("computed", rows)[:, level]
    added = (without - recent.under_both("computed", column, level)).sum()
    return saved + float(added * tally.cell(column, draft).exits / rows["exits"][:, column].sum())
