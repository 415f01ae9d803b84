"""What some audits add up to at given thresholds, as `/admin/adaptive-compute` shows it."""

from typing import Any, NamedTuple

from deployments.adaptive.audit.calibration import corrected_bound
from deployments.adaptive.audit.ledger import Tally
from deployments.adaptive.audit.served_drafts import DraftCounts
from deployments.adaptive.audit.sums import Savings
from deployments.adaptive.audit.thresholds import (
    CAPS,
    THRESHOLDS,
    column_of_cap,
    draft_level_of,
    level_of,
)
from deployments.adaptive.drafts import DRAFT_THRESHOLDS

Json = dict[str, Any]


class Part(NamedTuple):
    """A tally, at a level for settling and one for drafts."""

    tally: Tally
    level: int | None = None
    draft: int | None = None

    @classmethod
    def at(cls, tally: Tally, threshold: float | None, draft_threshold: float | None) -> "Part":
        return cls(tally, level_of(threshold), draft_level_of(draft_threshold))


def figures_of(*parts: Part) -> Json:
    cells = [(tally.cell(*levels), tally.recent.correction) for tally, *levels in parts]
    could_exit = round(sum(cell.could_exit for cell, _ in cells))
    seen = sum(cell.changed + cell.drafts_changed for cell, _ in cells)
    further = sum(cell.further_changes(correction) for cell, correction in cells)
    spread = max(cell.unchanged / each.samples if each.changed else 0 for cell, each in cells)
    tokens = sum((tally.tokens_saved(*levels) for tally, *levels in parts), Savings())
    compute = sum((tally.compute_saved(*levels) for tally, *levels in parts), Savings())
    return {
        "audited": sum(part.tally.compared for part in parts),
        "could_exit": could_exit,
        "changed": round(seen + further),
        "changed_at_most": float(corrected_bound(seen, further, could_exit, spread)),
        "uncomparable": sum(part.tally.uncomparable for part in parts),
        "tokens_saved": tokens.share,
        "tokens_saved_95": tokens.interval,
        "compute_saved": compute.share,
        "compute_saved_95": compute.interval,
    }


def sweeps_of(tally: Tally) -> Json:
    """With no drafts: the figures for every threshold, and every cap that an audit has reached."""
    levels = enumerate(THRESHOLDS if tally.requests else ())
    return {
        "sweep": [{"threshold": each, **figures_of(Part(tally, level))} for level, each in levels],
        "caps": [_of_cap(tally, cap) for cap in CAPS if tally.cell(column_of_cap(cap)).exits],
    }


def of_written(tally: Tally) -> Json:
    """The field `written`, if any audit has tried to write its answer."""
    counts = tally.written.counts
    if not counts.answers + counts.unfinished:
        return {}
    return {
        "written": vars(counts) | {"extra_tokens": counts.extra_tokens / max(1, counts.answers)}
    }


def of_drafts(
    tally: Tally, served: DraftCounts | None, threshold: float | None, why_off: str | None
) -> Json:
    """The field `drafts`, if any was tried. Its `sweep` is of drafts alone, with no probes."""
    if not (tally.drafts or served):
        return {}
    served = served or DraftCounts()
    levels = enumerate(DRAFT_THRESHOLDS if tally.drafts else ())
    drafts = {
        "threshold": threshold,
        "off_because": why_off if threshold is None else None,
        "audited": tally.drafts,
        "served": {"tried": served.tried, "kept": served.kept, "thrown_away": served.thrown_away},
        "sweep": [{"threshold": each, **_of_draft_level(tally, level)} for level, each in levels],
    }
    return {"drafts": drafts}


def _of_draft_level(tally: Tally, level: int) -> Json:
    cell = tally.cell(None, level)
    return {
        "kept": round(cell.kept),
        "thrown_away": round(cell.thrown_away),
        "changed": round(cell.drafts_changed),
        "tokens_saved": tally.tokens_saved(None, level).share,
        "compute_saved": tally.compute_saved(None, level).share,
    }


def _of_cap(tally: Tally, cap: int) -> Json:
    """The cap alone, with no threshold beside it."""
    column = column_of_cap(cap)
    return {
        "thinking_cap": cap,
        "exits": round(tally.cell(column).exits),
        "changed": round(tally.changed_at_probes(column)),
        "tokens_saved": tally.tokens_saved(column).share,
        "compute_saved": tally.compute_saved(column).share,
    }
