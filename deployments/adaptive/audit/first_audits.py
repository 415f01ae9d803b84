"""Which of a Gateway's first audits are still running. See `Tally.is_lopsided`."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from cluster.messages import AnswerKind, LoopOptions
from deployments.adaptive.audit.ledger import FIRST_AUDITS

_LONGEST_WAIT_S = 1800
"""One request that is stuck in a queue must not keep early exit off."""


class FirstAudits:
    def __init__(self) -> None:
        self._begun: Counter[tuple[str, AnswerKind]] = Counter()
        self._running: dict[object, tuple[str, AnswerKind, float]] = {}

    @contextmanager
    def following(self, options: LoopOptions) -> Iterator[None]:
        """Wrap each choice's stream in this."""
        stream = object()
        if options.audit and self._begun[key := (options.audit.rule, options.kind)] < FIRST_AUDITS:
            self._begun[key] += 1
            self._running[stream] = *key, time.monotonic()
        try:
            yield
        finally:
            self._running.pop(stream, None)

    def running(self, rule: str) -> set[AnswerKind]:
        since = time.monotonic() - _LONGEST_WAIT_S
        return {kind for each, kind, at in self._running.values() if each == rule and at > since}
