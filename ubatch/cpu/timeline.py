"""A record of where one rank's time goes, for benchmarks."""

import time
from collections import deque
from typing import Literal, TypedDict

MAX_SPANS = 1_000_000
"""Beyond this many, the oldest spans are dropped, in case a timeline is never stopped."""

Kind = Literal["compute", "wait", "transfer"]


class Span(TypedDict):
    """Times are `time.monotonic()` seconds, so the ranks of one host line up."""

    kind: Kind
    name: str
    step: int
    microbatch: int
    start: float
    end: float
    bytes: int


class Timeline:
    """Only one microbatch runs at a time, so each compute or wait span starts as the last ends."""

    def __init__(self) -> None:
        self._spans: deque[Span] | None = None
        self._step = -1
        self._lap_start = 0.0

    def start(self) -> None:
        self._spans, self._step = deque(maxlen=MAX_SPANS), -1

    def stop(self) -> list[Span]:
        spans, self._spans = self._spans, None
        return list(spans or ())

    def begin_step(self) -> None:
        self._step += 1
        self._lap_start = time.monotonic()

    def lap(self, kind: Kind, name: str, microbatch: int) -> None:
        """Record a span from the previous call, or the start of the step, until now."""
        start, self._lap_start = self._lap_start, time.monotonic()
        self.add(kind, name, microbatch, start, self._lap_start)

    def add(
        self, kind: Kind, name: str, microbatch: int, start: float, end: float, size: int = 0
    ) -> None:
        if self._spans is not None:
            self._spans.append(
                Span(
                    kind=kind,
                    name=name,
                    step=self._step,
                    microbatch=microbatch,
                    start=start,
                    end=end,
                    bytes=size,
                )
            )
