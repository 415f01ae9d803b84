"""A prefill rank's side of the autopilot: it tells how busy it is, and follows no target."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client.core import CounterMetricFamily, Metric

from cluster.stream import GenerationRequest
from deployments.controller.autopilot.prefill_load import PrefillReport


class PrefillTime:
    """Implements `PrefillService`. It never asks the core, whose steps here take seconds."""

    def __init__(self) -> None:
        self._prompts = 0
        self._busy_s = self._reported_s = 0.0
        self._counted_at = self._reported_at = time.monotonic()

    @contextmanager
    def computing(self, request: GenerationRequest) -> Iterator[None]:
        """Wrap a request's stream in this."""
        weight = not request.is_background
        self._count(weight)
        try:
            yield
        finally:
            self._count(-weight)

    async def observe_prefills(self) -> PrefillReport:
        self._count(0)
        busy_s, seconds = self._busy_s - self._reported_s, self._counted_at - self._reported_at
        self._reported_s, self._reported_at = self._busy_s, self._counted_at
        return PrefillReport(busy_s / seconds if seconds else 0, self._prompts)

    def series(self) -> list[Metric]:
        self._count(0)
        meaning = "Time in which the rank had a prompt, apart from background work."
        return [CounterMetricFamily("thinkserve_prefill_busy_seconds", meaning, self._busy_s)]

    def _count(self, more_prompts: int) -> None:
        now = time.monotonic()
        if self._prompts:
            self._busy_s += now - self._counted_at
        self._counted_at = now
        self._prompts += more_prompts
