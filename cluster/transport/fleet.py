"""Live links to every replica of one deployment."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic

from cluster.transport.link import Address, connect
from cluster.transport.rpc import Peer, Service

logger = logging.getLogger("ray.serve")

_RECONNECT_DELAY_S = 1


@dataclass(frozen=True)
class Member:
    """What a replica publishes about itself."""

    id: str
    address: Address
    group: str = ""
    rank: int = 0
    group_size: int = 1
    config_hash: str = ""
    """`EngineSpec.config_hash` of the options that it was deployed with."""


class Fleet(Generic[Service]):
    """A replica that is no longer listed keeps its link, so that its streams can finish."""

    def __init__(self) -> None:
        self.listed: dict[str, Member] = {}
        """The replicas that Serve says are running."""
        self.linked: dict[str, tuple[Member, Peer[Service]]] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._link_tasks: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._heard_from_serve = False

    def update(self, members: Iterable[Member]) -> None:
        self.listed = {member.id: member for member in members}
        self._heard_from_serve = True
        for member in self.listed.values():
            self.link(member)
        self._announce()

    def link(self, member: Member) -> None:
        """Connect to a replica, listed or not."""
        if member.id not in self._link_tasks:
            self._link_tasks[member.id] = asyncio.create_task(self._keep_linked(member))

    def is_complete(self) -> bool:
        """Whether every running replica is linked."""
        return self._heard_from_serve and self.listed.keys() <= self.linked.keys()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    def close(self) -> None:
        for task in self._link_tasks.values():
            task.cancel()

    async def _keep_linked(self, member: Member) -> None:
        try:
            await self._hold_link(member)
            while member.id in self.listed:
                await asyncio.sleep(_RECONNECT_DELAY_S)
                await self._hold_link(member)
        finally:
            del self._link_tasks[member.id]

    async def _hold_link(self, member: Member) -> None:
        try:
            peer: Peer[Service] = Peer(await connect(member.address))
        except OSError:
            return
        self.linked[member.id] = member, peer
        self._announce()
        try:
            await peer.run()
        except Exception:
            logger.exception("The link to replica %s failed.", member.id)
        finally:
            del self.linked[member.id]
            self._announce()
            self._drop_group_of(member)

    def _drop_group_of(self, lost: Member) -> None:
        # The group's other ranks wait for the lost one in a collective, so their streams are stuck.
        if lost.group_size > 1 and lost.id in self.listed:
            for member, peer in self.linked.values():
                if member.group == lost.group:
                    peer.close()

    def _announce(self) -> None:
        self.on_change()
        self._changed.set()
        self._changed = asyncio.Event()
