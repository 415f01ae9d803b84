"""Choose whether one kind of request tries drafts, together with its threshold for settling.

Both kinds of exit share `max_changed`, so drafts may call for a stricter threshold to settle.
"""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from deployments.adaptive.audit.calibration import (
    CONFIDENCE,
    best_level,
    fewest_audits,
    last_safe_column_of,
    less_a_price,
    loosest_safe_level,
)
from deployments.adaptive.audit.recent import LATEST, Recent, Rows
from deployments.adaptive.audit.thresholds import DRAFT_LEVELS, THRESHOLDS
from deployments.adaptive.drafts import DRAFT_THRESHOLDS

MOST_THROWN_AWAY = 2 / 3
"""Of the drafts that are begun. Each holds up its reply, however little it computes."""
_FEWEST_TRIED = 30
"""Fewer drafts than this show no saving."""

WhyNoDrafts = Literal["too_few_audits", "changes_answers", "thrown_away", "saves_nothing"]


class Calibration(NamedTuple):
    """What the audits of one kind allow."""

    threshold: float | None = None
    draft_threshold: float | None = None
    why_no_drafts: WhyNoDrafts | None = "too_few_audits"
    is_conclusive: bool = False
    """Whether some exit is shown to be safe, even if it does not pay."""


class DraftTerms(NamedTuple):
    """What drafts must show, besides that they are safe."""

    must_pay: bool = True
    fresh_audits: int = LATEST
    """Only so many of the latest audits can show that they pay. See `ServedDrafts`."""


def calibrate(
    recent: Recent, max_changed: float, drafts: DraftTerms | None, may_settle: bool = True
) -> Calibration:
    """The thresholds that save most compute within `max_changed`. With no terms, no drafts."""
    loosest = loosest_safe_level(recent, max_changed) if may_settle else None
    usual = best_level(recent, loosest)
    without = Calibration(_threshold_at(usual), is_conclusive=loosest is not None)
    if drafts is None or not recent.latest["has_draft"].any():
        return without
    fresh = replace(recent, latest=_judged(recent.latest, drafts))
    safe = _safe_levels(recent.rows, max_changed)
    levels = [each for each in safe if not drafts.must_pay or _is_often_kept(fresh.latest, each)]
    if not levels:
        return without._replace(why_no_drafts=_why_not(fresh, max_changed, safe, drafts))

    draft, level, gains = _best_pair(fresh, levels, max_changed, loosest, usual)
    if drafts.must_pay and fresh.latest["has_draft"].sum() < _FEWEST_TRIED:
        return without._replace(why_no_drafts=_for_want_of_audits(drafts))
    if drafts.must_pay and _mean_at_least(gains) <= 0:
        return without._replace(why_no_drafts="saves_nothing", is_conclusive=True)
    return Calibration(_threshold_at(level), DRAFT_THRESHOLDS[draft], None, True)


def loosest_level_beside(recent: Recent, draft: int | None, max_changed: float) -> int | None:
    """The loosest level for settling that is safe with drafts at `draft`, and without them.

    Some requests allow no draft, and older audits may have tried none. They must neither be left
    out, nor hide the changes of those that did.
    """
    views = [recent]
    if draft is not None:
        views.append(drafted := recent.with_drafts(draft))
        if not (has_draft := drafted.rows["has_draft"]).all():
            views.append(replace(drafted, rows=drafted.rows[has_draft]))
    levels = [loosest_safe_level(each, max_changed) for each in views]
    return None if None in levels else min(each or 0 for each in levels)


def _judged(latest: Rows, terms: DraftTerms) -> Rows:
    return latest[max(0, len(latest) - terms.fresh_audits) :] if terms.must_pay else latest


def _safe_levels(rows: Rows, max_changed: float) -> list[int]:
    """Those that keep some drafts. Only drafts that some threshold would keep are evidence."""
    rows = rows[rows["draft_kept"][:, -1]]
    changed = rows["draft_kept"] & rows["draft_changed"][:, None]
    loosest = last_safe_column_of(rows, changed, max_changed)
    keeps = rows["draft_kept"][rows["is_compared"]].any(0)
    return [] if loosest is None else np.flatnonzero(keeps[: loosest + 1]).tolist()


def _is_often_kept(rows: Rows, level: int) -> bool:
    kept, written = rows["draft_kept"][:, level].sum(), rows["draft_written"][:, level].sum()
    return bool(kept and written - kept <= MOST_THROWN_AWAY * written)


def _why_not(fresh: Recent, max_changed: float, safe: list[int], terms: DraftTerms) -> WhyNoDrafts:
    loosest, rows = DRAFT_LEVELS - 1, fresh.rows
    if terms.must_pay and fresh.latest["has_draft"].sum() < _FEWEST_TRIED:
        return _for_want_of_audits(terms)
    if terms.must_pay and not _is_often_kept(fresh.latest, loosest):
        return "thrown_away"
    compared = (rows["draft_kept"][:, loosest] & rows["is_compared"]).sum()
    return "changes_answers" if safe or compared >= fewest_audits(max_changed) else "too_few_audits"


def _for_want_of_audits(terms: DraftTerms) -> WhyNoDrafts:
    return "thrown_away" if terms.fresh_audits < LATEST else "too_few_audits"


def _best_pair(
    recent: Recent, drafts: list[int], max_changed: float, loosest: int | None, usual: int | None
) -> tuple[int, int | None, NDArray[np.float64]]:
    """The levels for drafts and for settling that save most, and what that gains on each audit."""
    before, is_compared = _costs(recent, usual), recent.latest["is_compared"]

    def gains(draft: int, level: int | None) -> NDArray[np.float64]:
        gained = before - _costs(replace(recent, rows=recent.rows[:0]).with_drafts(draft), level)
        # What is saved on replies that cannot be checked is no reason to try drafts.
        return np.where(is_compared, gained, np.minimum(gained, 0))

    # A level can do no better than with the usual threshold or none, so few need the full test.
    hopes = np.zeros(DRAFT_LEVELS)
    hopes[drafts] = [max(gains(each, level).sum() for level in {usual, None}) for each in drafts]
    prices = hopes - less_a_price(hopes, DRAFT_THRESHOLDS)
    best, most = None, -math.inf
    for draft in sorted(drafts, key=lambda each: prices[each] - hopes[each]):
        if hopes[draft] - prices[draft] <= most:
            break
        safe = None if loosest is None else loosest_level_beside(recent, draft, max_changed)
        level = best_level(recent.with_drafts(draft), safe)
        if (worth := (gained := gains(draft, level)).sum() - prices[draft]) > most:
            best, most = (draft, level, gained), worth
    assert best is not None
    return best


def _costs(recent: Recent, level: int | None) -> NDArray:
    latest = recent.latest
    return latest["unprobed"] if level is None else recent.corrected("computed", latest)[:, level]


def _mean_at_least(values: NDArray[np.float64]) -> float:
    """Student's one-sided bound on the mean, at `CONFIDENCE`."""
    error = values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - stdtrit(len(values) - 1, CONFIDENCE) * error)


def _threshold_at(level: int | None) -> float | None:
    return None if level is None else THRESHOLDS[level]
