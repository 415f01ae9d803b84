"""Live links to every replica of one deployment."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Generic

from cluster.config import Role
from cluster.transport.link import Address, connect
from cluster.transport.rpc import Args, Peer, PeerLost, Reply, Service

logger = logging.getLogger("ray.serve")

_RELINK_DELAY_S = 0.05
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
    """A hash of the engine options, the code and the `runtime_env` that it was deployed with."""
    dense_rank: int = 0
    """The rank that `vllm serve` would give a dense replica, which here is a group of its own."""
    role: Role = "both"
    model: str = ""
    """Its model's key under `models`, if there is such a section."""

    @property
    def role_field(self) -> dict[str, str]:
        """The `role` of its series and of its rows in replies. None without prefill groups."""
        return {} if self.role == "both" else {"role": self.role}

    @property
    def data_parallel_rank(self) -> int:
        """The number by which the header `X-data-parallel-rank` names this rank."""
        return self.rank if self.group_size > 1 else self.dense_rank


class Fleet(Generic[Service]):
    """Keeps a link to each replica. One that Serve is stopping keeps it, for its last streams."""

    def __init__(self, model: str = "") -> None:
        """With `model`, calls reach that model's part of a replica that serves several."""
        self._model = model
        self.listed: dict[str, Member] = {}
        """The replicas that Serve says are running."""
        self.linked: dict[str, tuple[Member, Peer[Service]]] = {}
        self.relinking: dict[str, Member] = {}
        """Replicas whose link has just closed. One try to reopen it tells a reset from a death."""
        self.on_change: Callable[[], None] = lambda: None
        self.on_close: Callable[[], None] = lambda: None
        self._link_tasks: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._heard_from_serve = False

    def update(self, members: Iterable[Member]) -> None:
        self.listed = {member.id: member for member in members}
        self._heard_from_serve = True
        for member in self.listed.values():
            self.link(member)
        self.announce()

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

    async def call_all(
        self,
        method: Callable[[Service, *Args], Awaitable[Reply]],
        *args: *Args,
        timeout_s: float,
    ) -> dict[Member, Reply | BaseException]:
        """Call every replica at once. One that fails or is late answers with the exception."""
        linked = list(self.linked.values())
        replies = await asyncio.gather(
            *(asyncio.wait_for(peer.call(method, *args), timeout_s) for _, peer in linked),
            return_exceptions=True,
        )
        unlinked = {member: PeerLost() for member in self.listed.values()}
        return unlinked | {
            member: reply for (member, _), reply in zip(linked, replies, strict=True)
        }

    async def has_died(self, member: Member, closed: Peer[Service]) -> bool:
        """Whether `closed` ended because a replica of its group is gone, and not by a reset."""

        def is_decided() -> bool:
            is_stale = member.id in self.linked and self.linked[member.id][1] is closed
            return not is_stale and not in_group(self.relinking.values())

        def in_group(members: Iterable[Member]) -> int:
            is_alone = member.group_size == 1
            return sum(m.id == member.id if is_alone else m.group == member.group for m in members)

        await self.wait_until(is_decided)
        return in_group(m for m, _ in self.linked.values()) < member.group_size

    def close(self) -> None:
        self.on_close()
        for task in self._link_tasks.values():
            task.cancel()

    async def _keep_linked(self, member: Member) -> None:
        try:
            while True:
                if peer := await self._connect(member):
                    await self._hold_link(member, peer)
                    await asyncio.sleep(_RELINK_DELAY_S)
                    continue
                await asyncio.sleep(_RECONNECT_DELAY_S)
                if member.id not in self.listed:
                    return
        finally:
            del self._link_tasks[member.id]
            self._give_up_on(member)

    async def _connect(self, member: Member) -> Peer[Service] | None:
        try:
            return Peer(await connect(member.address), self._model)
        except OSError:
            self._give_up_on(member)
            return None

    async def _hold_link(self, member: Member, peer: Peer[Service]) -> None:
        self.linked[member.id] = member, peer
        self.relinking.pop(member.id, None)
        self.announce()
        try:
            await peer.run()
        except Exception:
            logger.exception("The link to replica %s failed.", member.id)
        finally:
            del self.linked[member.id]
            self.relinking[member.id] = member
            self.announce()

    def _give_up_on(self, lost: Member) -> None:
        if self.relinking.pop(lost.id, None) is None:
            return
        # The group's other ranks wait for the lost one in a collective, so their streams are stuck.
        for member, peer in self.linked.values():
            if lost.group_size > 1 and member.group == lost.group:
                peer.close()
        self.announce()

    def announce(self) -> None:
        """Have those that wait check their conditions again."""
        self.on_change()
        self._changed.set()
        self._changed = asyncio.Event()
