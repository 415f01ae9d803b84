import pytest
from prometheus_client import Histogram

from cluster.engine.vllm_stats import TalliedHistogram


def test_a_tally_gives_the_series_that_observing_each_value_does():
    plain, tallied = (Histogram("gaps", "", buckets=[0.01, 0.1], registry=None) for _ in range(2))
    tally = TalliedHistogram(tallied)
    for step in ([0.005] * 3, [0.01, 0.01, 0.02], [], [7, 0.1, -0.001, 7]):
        for value in step:
            plain.observe(value)
            tally.observe(value)
        tally.flush()

    def values(histogram):
        (family,) = histogram.collect()
        return [sample.value for sample in family.samples if sample.name != "gaps_created"]

    assert values(tallied) == pytest.approx(values(plain))
