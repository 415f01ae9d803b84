"""A scrape reaches any one Gateway, which then asks the others for their series."""

import asyncio

from prometheus_client.core import Metric

from cluster.services import GatewayService
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Endpoint, PeerLost
from deployments.gateway.http.reporting.series import GatewaySeries


class Peers:
    """`gateways` follows all the Gateways, this one included."""

    def __init__(self, own_id: str = "0", gateways: Fleet[GatewayService] | None = None) -> None:
        self.own = GatewaySeries()
        self.endpoint = Endpoint[GatewayService](self.own)
        self._own_id = own_id
        self._gateways: Fleet[GatewayService] = gateways or Fleet()

    async def offer(self, host: str) -> Member:
        """Serve our series to the other Gateways, which need the result in order to find us."""
        await self.endpoint.start(host)
        return Member(self._own_id, self.endpoint.address)

    async def metrics(self, timeout_s: float) -> dict[str, list[Metric] | BaseException]:
        """Each Gateway's series, by its id. One that fails or is late answers with the exception.

        Nothing is cached: copies of different ages would make a counter seem to fall.
        """
        calls = {self._own_id: self.own.metrics()} | {
            name: peer.call(GatewayService.metrics)
            for name, (_, peer) in self._gateways.linked.items()
            if name != self._own_id
        }
        replies = await asyncio.gather(
            *(asyncio.wait_for(call, timeout_s) for call in calls.values()), return_exceptions=True
        )
        unlinked = dict.fromkeys(self._gateways.listed, PeerLost())
        return unlinked | dict(zip(calls, replies, strict=True))
