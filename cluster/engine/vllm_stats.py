"""vLLM's own series and log lines for one rank, recorded so that its tokens wait little."""

import asyncio
from bisect import bisect_left
from collections import Counter

from prometheus_client import Histogram
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import (
    PrometheusStatLogger,
    StatLoggerManager,
    load_stat_logger_plugin_factories,
)
from vllm.v1.metrics.stats import IterationStats, SchedulerStats

_STEPS_DELAY_S = 0.1


class VllmStats:
    def __init__(self, config: VllmConfig, index: int, log_stats: bool) -> None:
        self._index = index
        self._steps: list[SchedulerStats] = []
        self.loggers = StatLoggerManager(
            config, [index], load_stat_logger_plugin_factories(), log_stats
        )
        self.loggers.log_engine_initialized()
        self._token_gaps = []
        for each in self.loggers.stat_loggers:
            if isinstance(each, PrometheusStatLogger):
                histograms = each.histogram_inter_token_latency
                histograms[index] = TalliedHistogram(histograms[index])
                self._token_gaps.append(histograms[index])

    def add_step(self, stats: SchedulerStats) -> None:
        """Steps are recorded several at a time, which saves a wake-up for each."""
        if not self._steps:
            asyncio.get_running_loop().call_later(_STEPS_DELAY_S, self.flush)
        self._steps.append(stats)

    def add_usage(self, stats: IterationStats) -> None:
        self.loggers.record(None, stats, engine_idx=self._index)
        for histogram in self._token_gaps:
            histogram.flush()

    def flush(self) -> None:
        steps, self._steps = self._steps, []
        for stats in steps:
            self.loggers.record(stats, None, engine_idx=self._index)


class TalliedHistogram:
    """Counts equal values at once. vLLM observes a gap for each token, and a step's are equal."""

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram
        self._values: list[float] = []
        self.observe = self._values.append

    def flush(self) -> None:
        histogram = self._histogram
        for value, times in Counter(self._values).items():
            histogram._sum.inc(value * times)
            histogram._buckets[bisect_left(histogram._upper_bounds, value)].inc(times)
        self._values.clear()
