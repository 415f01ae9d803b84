"""A Gateway that Serve stops copies its responses to those that stay.

It begins as soon as Serve no longer lists it, since a drain that takes too long ends in a kill.
It keeps its own copies, so that no search falls between the two Gateways.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from cluster.transport.rpc import Peer
from deployments.gateway.http.reporting.peers import Peers
from deployments.gateway.responses.finder import NO_ANSWER, TIMEOUT_S
from deployments.gateway.responses.record import PAGE_BYTES, Head, Part, Record
from deployments.gateway.responses.store import LONGEST_WAIT_S, Store

logger = logging.getLogger("ray.serve")

_BATCH_BYTES = 2**23
"""After this much, the Gateway with most room is chosen anew."""
_ARRIVAL_TIMEOUT_S = 60


class Begin(NamedTuple):
    head: Head


class Pieces(NamedTuple):
    head: Head
    part: Part
    pieces: list[bytes]


class End(NamedTuple):
    head: Head
    age_s: float


Step = Begin | Pieces | End


class Heir:
    """Takes the responses of Gateways that leave."""

    def __init__(self, store: Store, is_willing: bool) -> None:
        self._store, self.is_willing = store, is_willing

    async def room_for_responses(self) -> int | None:
        """None if this Gateway takes none."""
        return self._store.free_bytes if self.is_willing else None

    async def inherit_responses(self, sender: str, steps: list[Step]) -> bool:
        if self.is_willing:
            for step in steps:
                self._take(sender, step)
        return self.is_willing

    def _take(self, sender: str, step: Step) -> None:
        store, head = self._store, step.head
        record = store.get(head.key)
        if isinstance(step, Begin):
            if not record or record.arriving_from or record.made_at < head.made_at:
                record = store.open(head.key, head.made_at)
                record.status, record.arriving_from = head.status, sender
                store.expire(record, _ARRIVAL_TIMEOUT_S)
        elif record and record.arriving_from == sender:
            if isinstance(step, Pieces):
                store.append(record, step.part, step.pieces)
            else:
                record.arriving_from = ""
                store.finish(record, step.age_s)


class Handover:
    def __init__(self, store: Store, peers: Peers, heir: Heir) -> None:
        """`heir` is this Gateway's own, which takes nothing while it leaves."""
        self._store, self._peers, self._heir = store, peers, heir
        self._unsent: list[Record] = []
        self._sending: asyncio.Task[None] | None = None
        self._is_exiting = False
        self._changed = asyncio.Event()

    def set_leaving(self, is_leaving: bool) -> None:
        self._changed.set()
        if is_leaving and not self._sending:
            self._heir.is_willing = False
            self._unsent = [r for r in self._store if not r.running and not r.arriving_from]
            self._store.on_finish = self._add
            self._sending = asyncio.create_task(self._send_all())
        elif not is_leaving and self._sending and not self._is_exiting:
            self._heir.is_willing = True
            self._sending.cancel()
            self._sending, self._unsent, self._store.on_finish = None, [], lambda record: None

    async def finish(self) -> None:
        """Wait for the background responses and the last copies, if any Gateway takes them."""
        self._is_exiting = True
        self.set_leaving(True)
        assert self._sending is not None
        await self._sending

    def _add(self, record: Record) -> None:
        self._unsent.append(record)
        self._changed.set()

    async def _send_all(self) -> None:
        sent = 0
        while not self._is_exiting or self._unsent or self._store.running:
            self._changed.clear()
            heir, may_be_one = await self._choose_heir()
            if heir and self._unsent:
                sent += await self._send_batch(heir)
            elif self._is_exiting and not may_be_one:
                break
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), LONGEST_WAIT_S)
        lost = sum(not record.is_evicted for record in (*self._unsent, *self._store.running))
        if sent or lost:
            logger.info("Other Gateways took %d stored responses, and %d are lost.", sent, lost)

    async def _choose_heir(self) -> tuple[Peer[Any] | None, bool]:
        """The Gateway with most room, and whether any may take responses, now or later."""
        listed = self._peers.fleet.listed
        others = [peer for name, peer in self._peers.others().items() if name in listed]
        calls = (asyncio.wait_for(p.call(Heir.room_for_responses), LONGEST_WAIT_S) for p in others)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        rooms = {p: room for p, room in zip(others, answers, strict=True) if isinstance(room, int)}
        may_be_one = answers.count(None) < len(listed.keys() - {self._peers.own_id})
        return max(rooms, key=rooms.__getitem__, default=None), may_be_one

    async def _send_batch(self, heir: Peer[Any]) -> int:
        """Send the newest records, and return how many. If that fails, they stay unsent."""
        batch, size = [], 0
        while self._unsent and size < _BATCH_BYTES:
            if not (record := self._unsent.pop()).is_evicted:
                batch.append(record)
                size += record.size
        with suppress(*NO_ANSWER):
            for steps in self._messages(batch):
                call = heir.call(Heir.inherit_responses, self._peers.own_id, steps)
                if not await asyncio.wait_for(call, TIMEOUT_S):
                    break
            else:
                return len(batch)
        self._unsent += reversed(batch)
        return 0

    def _messages(self, records: list[Record]) -> Iterator[list[Step]]:
        steps, size = list[Step](), 0
        for step in (step for record in records for step in self._steps_of(record)):
            steps.append(step)
            size += sum(map(len, step.pieces)) if isinstance(step, Pieces) else 0
            if size >= PAGE_BYTES:
                yield steps
                steps, size = [], 0
        yield steps

    def _steps_of(self, record: Record) -> Iterator[Step]:
        """A record may be dropped between any two steps. It then gets no `End`."""
        if record.is_evicted:
            return
        head, age_s, parts = record.head, self._store.age_of(record), list(record.parts)
        yield Begin(head)
        for part in parts:
            start, is_last = 0, False
            while not is_last and not record.is_evicted:
                pieces, is_last = record.page(part, start)
                start += len(pieces)
                yield Pieces(head, part, pieces)
        if not record.is_evicted:
            yield End(head, age_s)
