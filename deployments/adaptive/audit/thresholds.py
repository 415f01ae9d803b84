"""The thresholds for which every audit is scored, so that audits add up as counts."""

from functools import lru_cache

_DOUBTS = (
    *(1, 2, 5, 10, 15, 20, 30, 40, 50, 70),
    *(100, 150, 200, 300, 400, 500, 700, 1000, 1500, 2000),
    *(3000, 4000, 5000, 7000, 10_000, 15_000, 20_000, 30_000, 40_000, 50_000),
)
THRESHOLDS = tuple((100_000 - doubt) / 100_000 for doubt in _DOUBTS)
"""From the strictest to the loosest. A *level* is an index into these."""


@lru_cache
def level_of(threshold: float | None) -> int | None:
    """The level that stands for `threshold`: the next looser, if it lies between two.

    None stands for no exits, as no confidence is above 1.
    """
    if threshold is None or threshold >= 1:
        return None
    looser = (level for level, each in enumerate(THRESHOLDS) if each <= threshold)
    return next(looser, len(THRESHOLDS) - 1)
