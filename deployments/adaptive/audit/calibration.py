"""Choose the threshold that saves most compute while changed answers stay under a limit."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtrc, betaincinv

from deployments.adaptive.audit.recent import Recent, Rows
from deployments.adaptive.audit.thresholds import LOOSEST, THRESHOLDS

CONFIDENCE = 0.9

_ABOUT_THE_SAME = 0.02
"""A threshold that allows ten times the doubt must save this share more, or it is not worth it."""
_SHORT_WINDOWS = (10, 20, 50, *range(100, 900, 100))
_SURPRISE = 0.005
"""The latest audits overrule the older ones if those, or the limit, make them this unlikely."""
_LEAST_EXPECTED_SHARE = 0.01


def changed_at_most(changed: ArrayLike, compared: ArrayLike) -> NDArray[np.float64]:
    """Clopper and Pearson's one-sided bound on the share, at `CONFIDENCE`."""
    count, compared = np.asarray(changed), np.asarray(compared)
    bound = betaincinv(count + 1, np.maximum(compared - count, 1), CONFIDENCE)
    return np.where(count < compared, bound, 1.0)


def fewest_audits(max_changed: float) -> int:
    """How many answers must be compared to show `max_changed`, if none of them changes."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_changed))


def choose_threshold(recent: Recent, max_changed: float) -> float | None:
    """The threshold that saves most, of those shown to be safe. None if none saves anything."""
    level = best_level(recent, loosest_safe_level(recent, max_changed))
    return None if level is None else THRESHOLDS[level]


def loosest_safe_level(recent: Recent, max_changed: float) -> int | None:
    """Requests that no threshold would stop are left out, or they would hide others' changes."""
    rows = recent.rows[recent.rows["could_exit"]]
    changed = recent.corrected("changed", rows)[:, : LOOSEST + 1]
    return last_safe_column_of(rows, changed, max_changed, recent.correction.samples)


def best_level(recent: Recent, loosest: int | None) -> int | None:
    """The level up to `loosest` that saves most compute. None if probing costs more than that."""
    if loosest is None:
        return None

    def saved_on(rows: Rows) -> NDArray[np.float64]:
        return rows["unprobed"].sum() - recent.corrected("computed", rows)[:, : loosest + 1].sum(0)

    if not (pays := saved_on(recent.latest) > 0).any():
        return None
    # What is saved on replies that cannot be checked is no reason to loosen it.
    saved = saved_on(recent.rows[recent.rows["could_exit"] & recent.rows["is_compared"]])
    return int(np.where(pays, less_a_price(saved, THRESHOLDS), -np.inf).argmax())


def less_a_price(saved: NDArray, thresholds: Sequence[float]) -> NDArray[np.float64]:
    """What the first `thresholds` save, less a price on doubt that lets the stricter win a tie."""
    doubts = 1 - np.array(thresholds[: len(saved)])
    return saved - _ABOUT_THE_SAME * max(1, saved.max()) * np.log10(doubts / doubts[0])


def last_safe_column_of(
    rows: Rows, changed: NDArray, max_changed: float, written: int = 0
) -> int | None:
    """The harshest column of a tally that is within the limit.

    Doubts about replies that cannot be compared may tighten the choice, but never loosen it.
    """
    # In the order of their ends, the hard requests that end a batch would look like a shift.
    order = rows["arrived_at"].argsort(kind="stable")
    samples = order[rows["is_compared"][order]], order[~rows["is_lost"][order]]
    columns = [last_safe_column(changed[sample], max_changed, written) for sample in samples]
    return None if None in columns else min(each or 0 for each in columns)


def corrected_bound(
    seen: ArrayLike, estimated: ArrayLike, compared: int, spread: ArrayLike
) -> NDArray[np.float64]:
    """The bound, if more changes are `estimated` from a sample of written answers.

    Each of those stands for `spread` exits. The audits then count as fewer, by as much as that
    raises the variance: Korn and Graubard's effective sample size.
    """
    changed = np.add(seen, estimated)
    variance = np.add(seen, np.multiply(estimated, np.maximum(1, spread)))
    weight = np.where(variance > 0, changed / np.maximum(variance, 1e-9), 1)
    return changed_at_most(weight * changed, weight * compared)


def is_plainly_over(changed: int, compared: int, max_changed: float) -> bool:
    """Whether so many changes are too unlikely for a share that is within the limit."""
    return _chance_of_at_least(changed, compared, max_changed) < 1 - CONFIDENCE


def shows_a_shift(changed: int, compared: int, expected_share: float) -> bool:
    """Whether so many changes are far too many for traffic like that which was audited before."""
    # Having seen no change yet does not make the first one a surprise.
    share = max(expected_share, _LEAST_EXPECTED_SHARE)
    return _chance_of_at_least(changed, compared, share) < _SURPRISE


def _chance_of_at_least(changed: int, compared: int, share: float) -> float:
    return float(bdtrc(changed - 1, compared, share)) if changed else 1.0


def last_safe_column(changed: NDArray, max_changed: float, written: int = 0) -> int | None:
    """The harshest column that is within the limit.

    `changed` has a row for each audit, oldest first, and its columns go from mild to harsh.
    A value between 0 and 1 is a chance, as estimated from so many `written` answers.
    """
    column = _before_first_failure(changed, max_changed, written)
    if column is not None and (window := audits_since_a_shift(changed[:, column], max_changed)):
        column = _before_first_failure(changed[-window:], max_changed, written)
    return column


def _before_first_failure(changed: NDArray, max_changed: float, written: int) -> int | None:
    """The last column before the first that fails its test.

    Testing in a fixed order, and stopping at the first failure, keeps one test's confidence.
    """
    if changed.dtype == bool:
        bounds = changed_at_most(changed.sum(0), len(changed))
    else:
        seen = (changed == 1).sum(0)
        spread = ((changed > 0).sum(0) - seen) / max(1, written)
        bounds = corrected_bound(seen, changed.sum(0) - seen, len(changed), spread)
    passed = int(np.cumprod(bounds <= max_changed).sum())
    return passed - 1 if passed else None


def audits_since_a_shift(changed: NDArray, max_changed: float) -> int | None:
    """How many of the latest audits count, which is fewer once the traffic has changed.

    Without this, harder traffic would have to fill most of the window before it counted.
    """
    chances = {}
    for window in _SHORT_WINDOWS:
        if window < len(changed) and (count := int(changed[-window:].sum())):
            before = changed_at_most(changed[:-window].sum(), len(changed) - window)
            chances[window] = _chance_of_at_least(count, window, min(max_changed, float(before)))
    oddest = min(chances, key=chances.__getitem__, default=None)
    return oddest if oddest and chances[oddest] < _SURPRISE else None
