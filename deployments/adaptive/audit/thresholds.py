"""The thresholds and the caps for which every audit is scored, so that audits add up as counts."""

from bisect import bisect_right
from functools import lru_cache

from deployments.adaptive.drafts import DRAFT_THRESHOLDS

_DOUBTS = (
    *(1, 2, 5, 10, 15, 20, 25, 30, 35, 40, 45, 50, 60, 70, 80, 90),
    *(100, 120, 150, 170, 200, 230, 260, 300, 350, 400, 450, 500, 600, 700, 800, 900),
    *(1000, 1200, 1500, 1700, 2000, 2500, 3000, 4000, 5000, 7000),
    *(10_000, 15_000, 20_000, 30_000, 40_000, 50_000),
)
THRESHOLDS = tuple((100_000 - doubt) / 100_000 for doubt in _DOUBTS)
"""From the strictest to the loosest. A *level* is an index into these."""
CAPS = tuple(round(128 * 2 ** (half / 2)) for half in range(17))
"""Caps on the thinking, in tokens, from the lowest."""
COLUMNS = len(THRESHOLDS) + len(CAPS)
"""An audit has a column for each threshold, and then one for each cap."""
LOOSEST = len(THRESHOLDS) - 1
DRAFT_LEVELS = len(DRAFT_THRESHOLDS)


@lru_cache
def level_of(threshold: float | None) -> int | None:
    """The level that stands for `threshold`: the next looser, if it lies between two.

    None stands for no exits, as no confidence is above 1.
    """
    return _level_in(THRESHOLDS, threshold)


def draft_level_of(threshold: float | None) -> int | None:
    """The same for `DRAFT_THRESHOLDS`. None stands for no drafts."""
    return _level_in(DRAFT_THRESHOLDS, threshold)


def _level_in(ladder: tuple[float, ...], threshold: float | None) -> int | None:
    if threshold is None or threshold >= 1:
        return None
    looser = (level for level, each in enumerate(ladder) if each <= threshold)
    return next(looser, len(ladder) - 1)


def cap_index(tokens: int) -> int:
    """The index in `CAPS` that stands for a cut after `tokens`: that of the next lower cap."""
    return max(0, bisect_right(CAPS, tokens) - 1)


def column_of_cap(tokens: int) -> int:
    return len(THRESHOLDS) + cap_index(tokens)
