"""Send the figures that describe users' requests to the engines that served them."""

import asyncio
from collections import defaultdict
from typing import Any

from cluster.messages import Rejection
from cluster.routing.pool import EnginePool
from cluster.services import EngineService, UsageEntry

_FLUSH_DELAY_S = 0.5


class UsageReporter:
    """Stands in for vLLM's `StatLoggerManager`. The series themselves live in the Engines."""

    def __init__(self, pool: EnginePool) -> None:
        self._pool = pool
        self._unsent: defaultdict[str, list[UsageEntry]] = defaultdict(list)

    def add(self, engine: str, entry: UsageEntry) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_later(_FLUSH_DELAY_S, self.flush)
        self._unsent[engine].append(entry)

    def flush(self) -> None:
        for engine, entries in self._unsent.items():
            self._pool.tell(engine, EngineService.record_usage, entries)
        self._unsent.clear()

    def record(self, engine_idx: str, iteration_stats: Any, **_: Any) -> None:
        if iteration_stats is not None:
            self.add(engine_idx, iteration_stats)

    def record_admission_rejection(self, reason: str) -> None:
        self.add(min(self._pool.fleet.linked, default=""), Rejection(reason))

    def log_engine_initialized(self) -> None:
        """The Engines do this."""

    def log(self) -> None:
        """The Engines do this."""
