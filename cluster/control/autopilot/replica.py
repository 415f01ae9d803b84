"""A rank's side of the autopilot: it times first tokens, and keeps the settings and the state."""

import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Self

from prometheus_client.core import Metric

from cluster.control.autopilot.config import AutopilotSettings
from cluster.control.autopilot.observations import Observation
from cluster.control.autopilot.pilot import PilotState
from cluster.control.autopilot.series import series_of
from cluster.control.autopilot.service import LEASE_S, PilotStatus
from cluster.messages import START, Versioned
from scheduler_plugin.step_log import Step

_FRESH_S = 5
"""Older steps and first tokens, as from while the Controller was down, are not reported."""
_MOST_FIRST_TOKENS = 4096


class FirstToken:
    """One request's wait, which counts as going on for the length of a `with` block."""

    def __init__(self, rank: "PilotedRank", arrived_at: float | None) -> None:
        self._rank, self._arrived_at = rank, arrived_at

    def __enter__(self) -> Self:
        if self._arrived_at is not None:
            # The Gateway's clock may be ahead of this node's.
            self._rank.waiting[self] = min(self._arrived_at, time.time())
        return self

    def came(self) -> None:
        if (since := self._rank.waiting.pop(self, None)) is not None:
            now = time.time()
            self._rank.first_tokens.append((now, now - since))

    def __exit__(self, *_: object) -> None:
        self._rank.waiting.pop(self, None)


class PilotedRank:
    def __init__(self, take_steps: Callable[[float], Awaitable[tuple[list[Step], int]]]) -> None:
        self.waiting: dict[FirstToken, float] = {}
        self.first_tokens: deque[tuple[float, float]] = deque(maxlen=_MOST_FIRST_TOKENS)
        self._take_steps = take_steps
        self._status = PilotStatus(Versioned(0, AutopilotSettings(), START), AutopilotSettings())
        self._state, self._stored_at = PilotState(), -math.inf

    @property
    def hides_demand(self) -> bool:
        return (state := self._fresh_state()) is not None and state.hides_demand

    def expect(self, arrived_at: float | None) -> FirstToken:
        """`arrived_at` is None for a request whose first token no client waits for."""
        return FirstToken(self, arrived_at)

    def series(self) -> list[Metric]:
        return series_of(self._status.applied.config, self._fresh_state())

    async def pilot_status(self) -> PilotStatus:
        return replace(self._status, state=self._fresh_state())

    async def configure_pilot(
        self, target: Versioned[AutopilotSettings], start: AutopilotSettings
    ) -> PilotStatus:
        if target.version >= self._status.applied.version:
            self._status = PilotStatus(target, start)
        return await self.pilot_status()

    async def observe(self) -> Observation:
        steps, queued = await self._take_steps(_FRESH_S)
        now = time.time()
        first_tokens_s = [seconds for at, seconds in self.first_tokens if now - at < _FRESH_S]
        self.first_tokens.clear()
        # Of those with no token yet, the ones that came first are being prefilled.
        queued_s = sorted(now - since for since in self.waiting.values())[:queued]
        return Observation(steps, first_tokens_s, queued_s)

    async def store_pilot_state(self, state: PilotState) -> None:
        self._state, self._stored_at = state, time.monotonic()

    def _fresh_state(self) -> PilotState | None:
        return self._state if time.monotonic() - self._stored_at < LEASE_S else None
