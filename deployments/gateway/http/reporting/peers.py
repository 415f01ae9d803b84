"""A scrape reaches any one Gateway, which then asks the others for their series."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client.core import Metric

from cluster.services import GatewayService
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Endpoint, Peer, PeerLost, Reply
from deployments.gateway.http.reporting.series import GatewaySeries


class Peers:
    """This Gateway's series, and its links to all the Gateways, which `gateways` follows."""

    def __init__(self, own_id: str, gateways: Fleet[GatewayService]) -> None:
        self.own = GatewaySeries()
        self.endpoint = Endpoint[GatewayService](self.own)
        self.own_id = own_id
        self.fleet = gateways

    async def offer(self, host: str) -> Member:
        """Serve our series to the other Gateways, and return the address that they need."""
        await self.endpoint.start(host)
        return Member(self.own_id, self.endpoint.address)

    def others(self) -> dict[str, Peer[Any]]:
        linked = self.fleet.linked.items()
        return {name: peer for name, (_, peer) in linked if name != self.own_id}

    def has_unlinked(self) -> bool:
        """Whether a Gateway that may be alive is missing from `others`."""
        fleet = self.fleet
        return bool({*fleet.listed, *fleet.relinking} - {*fleet.linked, self.own_id})

    async def metrics(self, timeout_s: float) -> dict[str, list[Metric] | BaseException]:
        """Each Gateway's series, never cached: a stale copy could make a counter seem to fall."""
        return await self._ask(GatewayService.metrics, timeout_s)

    async def open_requests(self, timeout_s: float) -> int:
        replies = await self._ask(GatewayService.open_requests, timeout_s)
        return sum(reply for reply in replies.values() if isinstance(reply, int))

    async def _ask(
        self, method: Callable[[GatewayService], Awaitable[Reply]], timeout_s: float
    ) -> dict[str, Reply | BaseException]:
        """Each Gateway's reply, by its id. One that fails or is late answers with the exception."""
        calls = {self.own_id: getattr(self.own, method.__name__)()} | {
            name: peer.call(method) for name, peer in self.others().items()
        }
        replies = await asyncio.gather(
            *(asyncio.wait_for(call, timeout_s) for call in calls.values()), return_exceptions=True
        )
        unlinked = dict.fromkeys(self.fleet.listed, PeerLost())
        return unlinked | dict(zip(calls, replies, strict=True))
