"""Choose the loosest threshold that keeps the share of changed answers under a limit."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtrc, betaincinv

from deployments.adaptive.audit.thresholds import THRESHOLDS

CONFIDENCE = 0.9

_SHORT_WINDOWS = (10, 20, 50, 100, 200, 400)
_SURPRISE = 0.005
"""The latest audits overrule the older ones if those, or the limit, make them this unlikely."""


def changed_at_most(changed: ArrayLike, compared: int) -> NDArray[np.float64]:
    """Clopper and Pearson's one-sided bound on the share, at `CONFIDENCE`."""
    count = np.asarray(changed)
    bound = betaincinv(count + 1, np.maximum(compared - count, 1), CONFIDENCE)
    return np.where(count < compared, bound, 1.0)


def choose_threshold(recent: NDArray[np.bool_], max_changed: float) -> float | None:
    """`recent` is as in `Tally`. None if not even the strictest threshold is shown to be safe."""
    level = loosest_safe_level(recent.sum(0), len(recent), max_changed)
    if level is not None and (window := _audits_since_a_shift(recent[:, level], max_changed)):
        level = loosest_safe_level(recent[-window:].sum(0), window, max_changed)
    return None if level is None else THRESHOLDS[level]


def loosest_safe_level(changed: ArrayLike, compared: int, max_changed: float) -> int | None:
    """Walk from the strictest threshold, and stop before the first whose bound is too high.

    Testing in a fixed order, and stopping at the first failure, keeps the confidence of one test.
    """
    passed = int(np.cumprod(changed_at_most(changed, compared) <= max_changed).sum())
    return passed - 1 if passed else None


def _audits_since_a_shift(changed: NDArray[np.bool_], max_changed: float) -> int | None:
    """Without this, harder traffic would have to fill most of the window before it counted."""
    chances = {}
    for window in _SHORT_WINDOWS:
        if window < len(changed) and (count := int(changed[-window:].sum())):
            before = changed_at_most(changed[:-window].sum(), len(changed) - window)
            chances[window] = bdtrc(count - 1, window, min(max_changed, float(before)))
    oddest = min(chances, key=chances.__getitem__, default=None)
    return oddest if oddest and chances[oddest] < _SURPRISE else None
