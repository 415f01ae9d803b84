"""A rank's side of the autopilot: it times first tokens, and exports the autopilot's series."""

import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from prometheus_client.core import Metric

from cluster.messages import Versioned
from cluster.stream import GenerationRequest
from deployments.controller.autopilot.background import BackgroundLimit
from deployments.controller.autopilot.config import AutopilotSettings
from deployments.controller.autopilot.observations import Observation, Queued, tokens_per_s
from deployments.controller.autopilot.pilot import PilotState
from deployments.controller.autopilot.service import LEASE_S, Applied
from deployments.engine.autopilot_series import series_of
from scheduler_plugin.hints import Lane
from scheduler_plugin.step_log import Pause, Step

_FRESH_S = 5
"""Older steps and first tokens, as from while the Controller was down, are not reported."""
_MOST_FIRST_TOKENS = 4096

TakeSteps = Callable[[float, int | None], Awaitable[tuple[list[Step], list[Pause], list[str]]]]


class PilotedRank:
    def __init__(self, take_steps: TakeSteps) -> None:
        self._take_steps = take_steps
        self._waiting: dict[str, tuple[float, GenerationRequest]] = {}
        self._resuming: dict[str, float] = {}
        """When each request came that carries on a client's stream, until its first token."""
        self._away: set[str] = set()
        self._was_away_s: dict[str, float] = {}
        self._first_tokens: deque[tuple[float, float]] = deque(maxlen=_MOST_FIRST_TOKENS)
        self._applied = Versioned(0, AutopilotSettings())
        self._state, self._heard_at = PilotState(), -math.inf
        self._background = BackgroundLimit()

    @property
    def hides_demand(self) -> bool:
        return (state := self._fresh_state()) is not None and state.hides_demand

    @contextmanager
    def expecting(self, request: GenerationRequest) -> Iterator[None]:
        """Wrap a request's stream in this, to time the wait for its first token."""
        if request.is_background:
            pass  # It may wait for any length of time, so it must not move the autopilot.
        elif request.lane is Lane.NORMAL and not request.failover:
            # The Gateway's clock may be ahead of this node's.
            self._waiting[request.id] = min(request.core.arrival_time, time.time()), request
        elif request.lane is not Lane.PROBE and (request.has_begun or request.lane.replaces_parent):
            self._resuming[request.id] = time.time()
        try:
            yield
        finally:
            self._waiting.pop(request.id, None)
            self._resuming.pop(request.id, None)
            self._was_away_s.pop(request.id, None)

    @contextmanager
    def away(self, request_id: str) -> Iterator[None]:
        """Wrap the wait for a prefill group in this. It delays the first token, but is no queue."""
        self._away.add(request_id)
        left_at = time.time()
        try:
            yield
        finally:
            self._away.discard(request_id)
            earlier_s = self._was_away_s.get(request_id, 0)
            self._was_away_s[request_id] = earlier_s + time.time() - left_at

    def note_token(self, request_id: str) -> None:
        self._resuming.pop(request_id, None)
        if (waiting := self._waiting.pop(request_id, None)) is not None:
            now, since = time.time(), waiting[0]
            self._first_tokens.append((now, now - since))

    def series(self) -> list[Metric]:
        return series_of(self._applied.config, self._fresh_state())

    async def pilot_settings(self) -> Applied:
        return self._applied

    async def configure_pilot(self, target: Versioned[AutopilotSettings]) -> Applied:
        if target.version >= self._applied.version:
            self._applied = target
        return self._applied

    async def observe(self) -> Observation:
        steps, pauses, queued_ids = await self._take_steps(_FRESH_S, self._background.slots)
        if self._has_lowered_background(steps):  # The core must not go on for another period.
            more, pauses, queued_ids = await self._take_steps(_FRESH_S, self._background.slots)
            steps += more
        now = time.time()
        first_tokens_s = [seconds for at, seconds in self._first_tokens if now - at < _FRESH_S]
        self._first_tokens.clear()
        queued = [
            Queued(
                now - since - self._was_away_s.get(request.id, 0),
                request.core.priority,
                _may_be_cut(request),
                request.tenant,
            )
            for since, request in filter(None, map(self._waiting.get, queued_ids))
        ]
        pauses += [Pause(now - since) for since in self._resuming.values()]
        away_s = [now - since for since, _ in filter(None, map(self._waiting.get, self._away))]
        return Observation(steps, first_tokens_s, queued, tokens_per_s(steps), pauses, 1, away_s)

    async def show_pilot_state(self, state: PilotState) -> None:
        self._state, self._heard_at = state, time.monotonic()

    def _has_lowered_background(self, steps: list[Step]) -> bool:
        settings, state = self._applied.config, self._fresh_state() or PilotState()
        is_held = settings.enabled and "itl_unreachable" not in state.unmet
        target_s = settings.itl_ms / 1000 if is_held and settings.itl_ms else None
        limit, before = self._background, self._background.slots
        limit.follow(time.monotonic(), steps, target_s, state.observed.itl_ms is not None)
        is_lower = limit.slots is not None and (before is None or limit.slots < before)
        return is_lower and any(step.background for step in steps)

    def _fresh_state(self) -> PilotState | None:
        return self._state if time.monotonic() - self._heard_at < LEASE_S else None


def _may_be_cut(request: GenerationRequest) -> bool:
    return request.adaptive is not None and request.adaptive.under_load is not None
