"""The links between the replicas of a rank that spans nodes.

The first of them, the leader, holds the engine core. The others, its followers, hold only workers.
A worker that has lost a peer waits in a collective for minutes, and Serve does not watch a gang
that it is stopping. So each replica watches the others itself.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Protocol

from cluster.transport.fleet import Fleet, Member
from cluster.transport.link import Address
from cluster.transport.rpc import Args, Endpoint, PeerLost, Reply

_RETRY_S = 0.1
_CALL_TIMEOUT_S = 600


class NodeLost(Exception):
    pass


class _NodeService(Protocol):
    async def until_ready(self) -> None: ...


class _Readiness(asyncio.Event):
    async def until_ready(self) -> None:
        await self.wait()


class RankNodes:
    def __init__(self) -> None:
        self._readiness = _Readiness()
        self._endpoint = Endpoint[_NodeService](self._readiness)
        self._others: Fleet[_NodeService] = Fleet()

    async def listen(self, host: str) -> Address:
        await self._endpoint.start(host)
        return self._endpoint.address

    async def connect(self, addresses: Sequence[Address]) -> None:
        """`addresses` are in the order of the nodes, and include this one's."""
        members = (Member(str(node), address) for node, address in enumerate(addresses))
        self._others.update(each for each in members if each.address != self._endpoint.address)
        await self._others.wait_until(self._others.is_complete)

    def also_serve(self, service: object) -> None:
        self._endpoint.also_serve(service)

    async def call_others(
        self, method: Callable[[Any, *Args], Awaitable[Reply]], *args: *Args
    ) -> list[tuple[str, Reply | BaseException]]:
        """Call what the other nodes `also_serve`. Returns each one's number and its reply."""
        replies = await self._others.call_all(method, *args, timeout_s=_CALL_TIMEOUT_S)
        return [(node.id, reply) for node, reply in replies.items()]

    def announce_ready(self) -> None:
        self._readiness.set()

    async def until_leader_is_ready(self) -> None:
        while True:
            with suppress(KeyError, PeerLost):  # The link is being opened again.
                return await self._others.linked["0"][1].call(_NodeService.until_ready)
            await asyncio.sleep(_RETRY_S)

    async def watch(self) -> NoReturn:
        """Raise `NodeLost` when another replica is gone. A link that was only reset is no loss."""
        others = self._others

        def lost() -> set[str]:
            return others.listed.keys() - others.linked.keys() - others.relinking.keys()

        await others.wait_until(lost)
        node = others.listed[min(lost())]
        raise NodeLost(f"Node {node.id} of the rank, at {node.address.host}, is gone.")

    def close(self) -> None:
        self._endpoint.close()
        self._others.close()
