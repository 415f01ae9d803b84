"""How far the audit lets the autopilot cut the thinking of short answers."""

from dataclasses import replace

import numpy as np

from cluster.control.autopilot.config import AutopilotSettings
from cluster.control.autopilot.ladder import LOWEST_CAP, efforts_up_to
from cluster.messages import Allowance, Effort
from deployments.adaptive.audit.calibration import choose_threshold, last_safe_column
from deployments.adaptive.audit.ledger import Ledger, Tally
from deployments.adaptive.audit.policy import Policy
from deployments.adaptive.audit.recent import Recent
from deployments.adaptive.audit.thresholds import CAPS, column_of_cap, level_of
from deployments.adaptive.config import AdaptiveSettings, options_for
from deployments.adaptive.presets import preset_for

_BEYOND_HEAVY = (0.9, 0.5)
"""A likely answer is a better one to stop at than whatever a cap would find."""


def allowance(
    ledger: Ledger, settings: AdaptiveSettings, model: str, autopilot: AutopilotSettings
) -> Allowance:
    """First the loosest confidence that is within the limit, and then the lowest cap beside it."""
    limit, max_effort = autopilot.max_changed or settings.max_changed, autopilot.max_effort
    if max_effort is None:
        return Allowance(limit)
    tally, preset = ledger.of("short"), preset_for(model)
    usual = Policy(settings, ledger).threshold(options_for(settings, model)) or 1
    steps = [preset.threshold(settings.method, effort) for effort in efforts_up_to(max_effort)]
    if limit is None:
        return Allowance(tokens_per_request=_tokens(ledger, level_of(min(usual, steps[-1])), None))
    if tally.is_lopsided:
        return Allowance(limit)

    steps += _BEYOND_HEAVY if max_effort == "heavy" else ()
    safe = choose_threshold(tally.recent, limit) or 1
    confidences = sorted({max(step, safe) for step in steps if max(step, safe) < usual})[::-1]
    level = level_of(min([usual, *confidences]))
    cap = _lowest_safe_cap(tally.recent, level, limit, max_effort)
    allowed = Allowance(limit, tuple(confidences), cap)
    return replace(allowed, tokens_per_request=_tokens(ledger, level, cap))


def _lowest_safe_cap(
    recent: Recent, level: int | None, limit: float, max_effort: Effort
) -> int | None:
    """A cap that no audited chain has reached changes nothing there, but is no evidence."""
    compared = Recent(recent.rows[recent.rows["is_compared"]])
    caps = [cap for cap in reversed(CAPS) if cap >= LOWEST_CAP[max_effort]]
    changed = [compared.under_both("changed", column_of_cap(cap), level) for cap in caps]
    if (last := last_safe_column(np.column_stack(changed), limit)) is None:
        return None
    return caps[last] if compared.stops_first(column_of_cap(caps[last]), level).any() else None


def _tokens(ledger: Ledger, level: int | None, cap: int | None) -> float | None:
    """The mean tokens of a request, over all kinds, with short answers cut at `level` and `cap`."""
    served, audited = ledger.served, sum(tally.requests for tally in ledger.kinds.values())
    if not audited:
        return served.tokens / served.requests if served.requests else None
    tokens = sum(tally.savings(None).tokens for tally in ledger.kinds.values())
    return (tokens - _saved(ledger.of("short"), level, cap)) / audited


def _saved(tally: Tally, level: int | None, cap: int | None) -> float:
    """Tokens over all its audits. What a cap adds to a threshold is known only of the latest."""
    saved, rows = tally.savings(level).saved, tally.recent.rows
    if cap is None:
        return saved
    column = column_of_cap(cap)
    without = rows["tokens"] if level is None else rows["spent"][:, level]
    added = (without - tally.recent.under_both("spent", column, level)).sum()
    return saved + float(added * tally.exits[column] / rows["exits"][:, column].sum())
