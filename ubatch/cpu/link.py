"""A rank's outgoing link. Loopback leaves nothing to hide, so benchmarks can slow it down."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Passage(NamedTuple, Generic[T]):
    sent: Future[T]
    start: float
    end: float | None
    """When a simulated link lets the transfer through. A real one does not say."""


class Link:
    def __init__(self) -> None:
        self._bytes_per_second: float | None = None
        self._free_at = 0.0
        self._wire = ThreadPoolExecutor(max_workers=1, thread_name_prefix="simulated-link")

    def simulate(self, bytes_per_second: float | None) -> None:
        if bytes_per_second is not None and not 0 < bytes_per_second < math.inf:
            raise ValueError(f"A link's bytes_per_second must be above 0, not {bytes_per_second}.")
        self._bytes_per_second = bytes_per_second

    def carry(self, size: int, send: Callable[[], T]) -> Passage[T]:
        """Call `send`: at once, or when `size` bytes have crossed behind those already queued."""
        if self._bytes_per_second is None:
            passage = Passage[T](Future(), time.monotonic(), None)
            passage.sent.set_result(send())
            return passage
        start = max(time.monotonic(), self._free_at)
        end = self._free_at = start + size / self._bytes_per_second

        def send_late() -> T:
            time.sleep(max(0.0, end - time.monotonic()))
            return send()

        return Passage(self._wire.submit(send_late), start, end)
