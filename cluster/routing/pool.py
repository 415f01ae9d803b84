"""EnginePool: `generate` over every engine, with routing, pinning, abort and failover."""

import asyncio
import itertools
import pickle
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

from cluster.routing.choice import Load, in_whole_groups, least_loaded
from cluster.routing.failover import with_failover
from cluster.services import EngineService
from cluster.stream import Delta, GenerationFailed, GenerationRequest
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Args, PeerLost, Reply
from scheduler_plugin.hints import Lane

NO_ENGINE = "No engine group is running. Retry the request shortly."


class EnginePool:
    """Uses only the engines with `config_hash`. During a redeploy, others may run another model."""

    def __init__(self, fleet: Fleet[EngineService], config_hash: str = "") -> None:
        self.fleet = fleet
        self._config_hash = config_hash
        self._id = uuid.uuid4().hex
        self._sent = Load()
        self._turns = itertools.count()
        self._routable: list[Member] = []
        fleet.on_change = self._refresh
        self._refresh()

    @property
    def can_generate(self) -> bool:
        return bool(self._routable)

    def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        return with_failover(request, self._generate_once, self._generate_once)

    def route(self, request: GenerationRequest) -> str:
        """The id of the engine that should serve `request`."""
        # A draining engine is no longer listed, but still serves the requests pinned to it.
        if request.engine is not None and self._can_continue_on(request.engine):
            return request.engine
        if request.lane is Lane.PROBE:
            raise GenerationFailed("The engine that holds the chain is gone.")
        if not self._routable:
            raise GenerationFailed(NO_ENGINE)
        asked_for = [m for m in self._routable if m.rank == request.core.data_parallel_rank]
        return least_loaded(asked_for or self._routable, self._load_of, next(self._turns)).id

    async def vllm_config(self) -> Any:
        """The config that the engines resolved. Waits for the first of them to start."""
        while True:
            await self.fleet.wait_until(lambda: self._routable)
            _, peer = self.fleet.linked[self._routable[0].id]
            with suppress(PeerLost):
                return pickle.loads(await peer.call(EngineService.pickled_config))
            await asyncio.sleep(0.1)

    async def call_all(
        self,
        method: Callable[[EngineService, *Args], Awaitable[Reply]],
        *args: *Args,
        timeout_s: float,
    ) -> dict[Member, Reply | BaseException]:
        """Call every engine at once. One that fails or is late answers with the exception."""
        linked = list(self.fleet.linked.values())
        replies = await asyncio.gather(
            *(asyncio.wait_for(peer.call(method, *args), timeout_s) for _, peer in linked),
            return_exceptions=True,
        )
        unlinked = {member: PeerLost() for member in self.fleet.listed.values()}
        return unlinked | {
            member: reply for (member, _), reply in zip(linked, replies, strict=True)
        }

    def tell(
        self, engine: str, method: Callable[[EngineService, *Args], Awaitable[None]], *args: *Args
    ) -> None:
        """Call one engine without waiting, if it is still there."""
        if engine in self.fleet.linked:
            self.fleet.linked[engine][1].tell(method, *args)

    async def _generate_once(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        engine = self.route(request)
        _, peer = self.fleet.linked[engine]
        with self._sent.add(engine, request.new_prompt_tokens) as claim:
            async with aclosing(peer.stream(EngineService.generate, request, self._id)) as deltas:
                async for delta in deltas:
                    claim.prefilled()
                    yield delta

    def _load_of(self, member: Member) -> int:
        """Our own requests count at once; other pools' count as the engine last reported them."""
        reported = self.fleet.linked[member.id][1].notice or {}
        return self._sent.tokens[member.id] + sum(reported.values()) - reported.get(self._id, 0)

    def _can_continue_on(self, engine: str) -> bool:
        if engine not in self.fleet.linked:
            return False
        return engine not in self.fleet.listed or any(m.id == engine for m in self._routable)

    def _refresh(self) -> None:
        running = (m for m in self.fleet.listed.values() if m.id in self.fleet.linked)
        self._routable = in_whole_groups(m for m in running if m.config_hash == self._config_hash)
