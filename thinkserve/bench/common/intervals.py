"""95% confidence intervals that hold for small samples."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pstdev, stdev

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)


def share_interval(shares: Sequence[float]) -> Interval:
    """Wilson's interval for the mean of values from 0 to 1."""
    n, mean = len(shares), fmean(shares)
    centre = mean + _Z**2 / (2 * n)
    spread = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2))
    scale = 1 + _Z**2 / n
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def exact_interval(shares: Sequence[float]) -> Interval:
    """Clopper and Pearson's exact binomial interval for the mean of values from 0 to 1."""
    from scipy.stats import beta  # Slow to import.

    n, hits = len(shares), sum(shares)
    low = beta.ppf(0.025, hits, n - hits + 1) if hits > 0 else 0
    high = beta.ppf(0.975, hits + 1, n - hits) if hits < n else 1
    return float(low), float(high)


def paired_interval(shares: Sequence[float], baseline: Sequence[float]) -> Interval:
    """Bonett and Price's interval for the mean of `shares` minus `baseline`.

    It adds one win and one loss to the data. A bootstrap would give an interval of zero width
    whenever the two agree on every problem, however few problems there are.
    """
    differences = [a - b for a, b in zip(shares, baseline, strict=True)] + [1, -1]
    centre, spread = fmean(differences), _Z * pstdev(differences) / math.sqrt(len(differences))
    return max(-1.0, centre - spread), min(1.0, centre + spread)


def ratio_interval(numerators: Sequence[float], denominators: Sequence[float]) -> Interval:
    """A bootstrap interval for a ratio of sums."""
    from scipy.stats import bootstrap  # Slow to import.

    if len(numerators) == 1:  # scipy wants two values to draw from.
        return (float(numerators[0] / denominators[0]),) * 2
    low, high = bootstrap(
        (numerators, denominators),
        lambda above, below, axis: above.sum(axis) / below.sum(axis),
        paired=True,
        method="percentile",
        n_resamples=2000,
        batch=100,
        rng=0,
    ).confidence_interval
    return float(low), float(high)


def repeated_ratio(
    numerators: Sequence[float], denominators: Sequence[float]
) -> tuple[float, Interval | None]:
    """The geometric mean of a few paired timings' ratios, and Student's interval for it."""
    from scipy.stats import t  # Slow to import.

    logs = [math.log(above / below) for above, below in zip(numerators, denominators, strict=True)]
    mean, n = fmean(logs), len(logs)
    if n == 1:
        return math.exp(mean), None
    spread = t.ppf(0.975, n - 1) * stdev(logs) / math.sqrt(n)
    return math.exp(mean), (math.exp(mean - spread), math.exp(mean + spread))
