"""Every rank of the model, for the calls that concern prefill groups as well."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from cluster.routing.pool import EnginePool
from cluster.services import EngineService
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Args, Reply


@dataclass(frozen=True)
class AllRanks:
    decode: EnginePool
    """The ranks that take requests. With no prefill groups they also prefill."""
    prefill: Fleet[EngineService] | None = None

    async def call(
        self,
        method: Callable[[EngineService, *Args], Awaitable[Reply]],
        *args: *Args,
        timeout_s: float,
    ) -> dict[Member, Reply | BaseException]:
        """As `Fleet.call_all`."""
        fleets = filter(None, (self.decode.fleet, self.prefill))
        by_fleet = await asyncio.gather(
            *(fleet.call_all(method, *args, timeout_s=timeout_s) for fleet in fleets)
        )
        return {member: reply for replies in by_fleet for member, reply in replies.items()}

    def close(self) -> None:
        for fleet in filter(None, (self.decode.fleet, self.prefill)):
            fleet.close()
