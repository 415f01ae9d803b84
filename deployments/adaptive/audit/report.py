"""The `audit` field of `/admin/adaptive-compute`."""

from collections.abc import Mapping
from typing import Any

from cluster.messages import AnswerKind
from deployments.adaptive.audit.calibration import changed_at_most
from deployments.adaptive.audit.ledger import Ledger, Savings, Tally
from deployments.adaptive.audit.thresholds import THRESHOLDS, level_of


def report(ledger: Ledger, thresholds: Mapping[AnswerKind, float | None]) -> dict[str, Any]:
    """`thresholds` are those in force, for each kind that has probes."""
    tallies = {kind: ledger.kinds.get(kind) or Tally() for kind in thresholds}
    open_ended = ledger.kinds.get("open") or Tally()
    at_their_levels = [(tally, level_of(thresholds[kind])) for kind, tally in tallies.items()]
    return {
        **_figures(*at_their_levels, (open_ended, None)),
        "open_ended": open_ended.requests,
        "kinds": {kind: _of_one_kind(tally, thresholds[kind]) for kind, tally in tallies.items()},
    }


def _of_one_kind(tally: Tally, threshold: float | None) -> dict[str, Any]:
    sweep = [
        {"threshold": each, **_figures((tally, level))} for level, each in enumerate(THRESHOLDS)
    ]
    level = level_of(threshold)
    changed_lately = 0 if level is None else int(tally.recent[:, level].sum())
    return {
        **_figures((tally, level)),
        "threshold": threshold,
        "recent": {"audited": len(tally.recent), "changed": changed_lately},
        "sweep": sweep if tally.requests else [],
    }


def _figures(*parts: tuple[Tally, int | None]) -> dict[str, Any]:
    compared = sum(tally.compared for tally, _ in parts)
    changed = sum(int(tally.changed[level]) for tally, level in parts if level is not None)
    savings = sum((tally.savings(level) for tally, level in parts), Savings())
    return {
        "audited": compared,
        "changed": changed,
        "changed_at_most": float(changed_at_most(changed, compared)),
        "uncomparable": sum(tally.uncomparable for tally, _ in parts),
        "tokens_saved": savings.share,
        "tokens_saved_95": savings.interval,
    }
