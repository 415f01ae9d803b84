"""Whether a model's engines are up, and for one that scales to zero, waking them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from ray.exceptions import RayError

from cluster.routing.pool import NO_ENGINE, EnginePool
from cluster.stream import Deliver, GenerationFailed, GenerationRequest, TokenSource
from deployments.gateway.spec import ModelSpec
from deployments.patches.serve_wake import StartStatus
from deployments.tracebacks import cause_in

logger = logging.getLogger("ray.serve")

State = Literal["ready", "loading", "asleep", "failed"]
ReportNeed = Callable[[bool], Awaitable[None]]
"""Tells Serve's autoscaler whether this Gateway needs the model's engines."""

_REPORT_PERIOD_S = 1
_REPORT_TIMEOUT_S = 5
_LEAST_PATIENCE_S = 60
_WHY_NOT: dict[State, str] = {
    "loading": "is loading. Retry the request shortly",
    "asleep": "is asleep. A request to generate wakes it",
    "failed": "failed to start",
}


class Availability:
    """A Gateway tells Serve itself when it needs the engines, so the Controller has no part."""

    def __init__(self, spec: ModelSpec, pool: EnginePool, report: ReportNeed | None) -> None:
        """`report` is needed only if the model may sleep."""
        self.failure = ""
        """Why Serve could not start the engines. It stays until they are tried again."""
        self._spec, self._pool, self._report = spec, pool, report
        self._serve = StartStatus()
        self._users = 0
        self._was_used = False
        """Since the last report."""
        self._waking_until = 0.0
        """A start goes on until then even if its clients have left, as they may come back."""
        self._is_replaced = False
        self._reporting: asyncio.Task[None] | None = None

    @property
    def state(self) -> State:
        if self._pool.can_generate:
            return "ready"
        if self.failure:
            return "failed"
        is_awake = not self._spec.may_sleep or self._serve.is_starting or self._is_needed
        return "loading" if is_awake else "asleep"

    @property
    def is_in_use(self) -> bool:
        return self._users > 0

    def note(self, status: StartStatus) -> None:
        """Take what Serve says of the engines' deployment."""
        if self._pool.can_generate:
            self._serve, self.failure = StartStatus(), ""
            return
        if status.failure:
            self.failure, self._waking_until = cause_in(status.failure) or status.failure, 0
        elif status.is_starting:
            self.failure = ""
        self._serve = status
        self._pool.fleet.announce()

    def note_replaced(self) -> None:
        """After a redeploy, no engine of this kind is going to start."""
        self._is_replaced, self._waking_until = True, 0
        self._pool.fleet.announce()

    def refusal(self) -> str:
        """Why a request to generate gets a 503. Empty if it is served, now or after a wait."""
        if self._pool.can_generate:
            return ""
        if self._is_replaced:
            return self.about("was changed or removed by a redeploy. Retry the request")
        if self._spec.may_sleep and not self._serve.failure:
            return ""
        return self.why_not(self.state) if self._spec.name else NO_ENGINE

    def why_not(self, state: State) -> str:
        return self.about(_WHY_NOT[state])

    def overloaded(self, vllms_message: str) -> str:
        return (
            f"{self.about('is overloaded')} {vllms_message}" if self._spec.name else vllms_message
        )

    def about(self, predicate: str) -> str:
        return f"The model `{self._spec.name}` {predicate}."

    def time_is_up(self) -> GenerationFailed:
        limit = f"{self._spec.routing.failover_wait_s:g} s (cluster.failover_wait_s)"
        return GenerationFailed(self.about(f"is still loading after {limit}. Retry the request"))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the model awake."""
        self._users += 1
        self._was_used = True
        if self._reporting is None or self._reporting.done():
            self._reporting = asyncio.create_task(self._report_while_needed())
        try:
            yield
        finally:
            self._users -= 1

    async def wake(self) -> None:
        """Call this while `in_use`. Returns once a group is up, or raises `GenerationFailed`."""
        pool, wait_s = self._pool, self._spec.routing.failover_wait_s
        if not pool.can_generate and not self.refusal():
            self.failure = ""
            self._waking_until = time.monotonic() + max(wait_s, _LEAST_PATIENCE_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await pool.fleet.wait_until(lambda: pool.can_generate or self.refusal())
        if not pool.can_generate:
            raise GenerationFailed(why) if (why := self.refusal()) else self.time_is_up()

    @property
    def _is_needed(self) -> bool:
        return self.is_in_use or time.monotonic() < self._waking_until

    async def _report_while_needed(self) -> None:
        assert self._report is not None
        while True:
            if self._pool.can_generate:
                self._waking_until = 0
            is_needed, self._was_used = self._is_needed or self._was_used, False
            try:
                async with asyncio.timeout(_REPORT_TIMEOUT_S):
                    await self._report(is_needed)
            except (TimeoutError, RayError):
                logger.warning("Serve's controller does not answer, so it cannot wake a model.")
            if is_needed:
                await asyncio.sleep(_REPORT_PERIOD_S)
            elif not self._was_used:
                return


class Waking:
    """Wraps the source of a model that may sleep, so that all its work keeps it awake.

    vLLM has checked and admitted a request that waits here, and has begun its stream.
    """

    def __init__(self, source: TokenSource, engines: Availability) -> None:
        self._source, self._engines = source, engines

    async def generate(self, request: GenerationRequest, deliver: Deliver) -> None:
        with self._engines.in_use():
            await self._engines.wake()
            await self._source.generate(request, deliver)
