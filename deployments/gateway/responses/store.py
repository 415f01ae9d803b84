"""The responses that one Gateway holds, for all its models, within bounds of size and age."""

import asyncio
import time
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context
from operator import attrgetter

from deployments.gateway.memory import Holding, SharedMemory
from deployments.gateway.responses.record import UNFINISHED, Head, Key, Page, Part, Record, Running

LONGEST_WAIT_S = 1
"""How long a call waits for a background response's next event, or for its end."""

_BYTES_PER_RECORD, _BYTES_PER_PIECE = 1536, 48
_made_at = attrgetter("made_at")


class Store(SharedMemory):
    """Other Gateways call its coroutines over their links."""

    def __init__(self, capacity: int, max_age_s: float) -> None:
        super().__init__(capacity, spares_small=False)
        self.max_age_s = max_age_s
        self.on_finish: Callable[[Record], None] = lambda record: None
        self.running: set[Record] = set()
        self._records: dict[Key, Record] = {}
        self._by_age: dict[str, list[Record]] = {}
        """For each tenant. A record from another Gateway may be older than those that were here."""

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records.values())

    @property
    def free_bytes(self) -> int:
        return self._capacity - self.total

    def get(self, key: Key) -> Record | None:
        return self._records.get(key)

    def open(self, key: Key, made_at: float | None = None) -> Record:
        """A new, empty record, in place of any that has this key."""
        if replaced := self._records.get(key):
            self.drop(replaced)
        record = self._records[key] = Record(key, made_at or time.time(), self.drop)
        insort(self._by_age.setdefault(key.tenant, []), record, key=_made_at)
        self._charge(record, _BYTES_PER_RECORD + len(key.id))
        return record

    def write(self, record: Record, status: str, parts: dict[Part, list[bytes]]) -> None:
        """Replace some parts. This may evict any record, including this one."""
        if not record.is_evicted:
            replaced = sum(_size(record.parts.get(part, [])) for part in parts)
            record.status = status
            record.parts |= parts
            self._charge(record, sum(map(_size, parts.values())) - replaced)

    def append(self, record: Record, part: Part, pieces: list[bytes]) -> None:
        if not record.is_evicted:
            record.parts.setdefault(part, []).extend(pieces)
            self._charge(record, _size(pieces))
        if record.running:
            record.running.wake_readers()

    def run(self, record: Record, running: Running) -> None:
        """Keep a background response open until its task ends."""

        def end(_: object) -> None:
            if record.status == UNFINISHED:
                self.write(record, "failed", {"reply": running.reply_as("failed")})
            record.running = None
            self.running.remove(record)
            running.wake_readers()
            self.finish(record)

        record.running = running
        self.running.add(record)
        running.task.add_done_callback(end)
        if record.is_evicted:
            running.cancel()

    def finish(self, record: Record, age_s: float = 0) -> None:
        """The record will not change again, and its age counts from here."""
        self.expire(record, self.max_age_s - age_s)
        self.on_finish(record)

    def expire(self, record: Record, delay_s: float) -> None:
        if record.expiry:
            record.expiry.cancel()
        if not record.is_evicted:
            # In the caller's context, the timer would keep its whole request alive.
            loop = asyncio.get_running_loop()
            record.expiry = loop.call_later(delay_s, self.drop, record, context=Context())

    def age_of(self, record: Record) -> float:
        assert record.expiry is not None
        return self.max_age_s - (record.expiry.when() - asyncio.get_running_loop().time())

    def drop(self, record: Record) -> None:
        if self._records.get(record.key) is not record:
            return
        del self._records[record.key]
        own = self._by_age[record.tenant]
        del own[own.index(record, bisect_left(own, record.made_at, key=_made_at))]
        if not own:
            del self._by_age[record.tenant]
        self.release(record)
        record.is_evicted = True
        record.parts.clear()
        if record.expiry:
            record.expiry.cancel()
        if record.running:
            record.running.cancel()  # Nobody could read its response.

    async def find_response(self, key: Key) -> Head | None:
        record = self._records.get(key)
        return record.head if record and not record.arriving_from else None

    async def read_response(self, head: Head, part: Part, start: int) -> Page | None:
        """The pieces from `start` on. None if the part is no longer what `head` described."""
        record = self._described_by(head)
        if record and part == "events" and record.running and start == len(record.parts[part]):
            with suppress(TimeoutError):
                async with asyncio.timeout(LONGEST_WAIT_S):
                    await record.running.changed.wait()
        if not record or record.is_evicted or (part != "events" and record.status != head.status):
            return None
        return record.page(part, start)

    async def cancel_response(self, head: Head) -> Head | None:
        """The record as it is afterwards. A response that has ended stays as it is."""
        if not (record := self._described_by(head)):
            return None
        if (running := record.running) and record.status == UNFINISHED:
            self.write(record, "cancelled", {"reply": running.reply_as("cancelled")})
            running.cancel()
            await asyncio.wait([running.task], timeout=LONGEST_WAIT_S)
        return None if record.is_evicted else record.head

    async def forget_older_response(self, key: Key, made_at: float) -> None:
        """A client has given this id to a new response, on another Gateway."""
        if (record := self._records.get(key)) and record.made_at < made_at:
            self.drop(record)

    def _described_by(self, head: Head) -> Record | None:
        record = self._records.get(head.key)
        is_whole = record and record.made_at == head.made_at and not record.arriving_from
        return record if is_whole else None

    def _charge(self, record: Record, amount: int) -> None:
        if record.size + amount > self._capacity:  # No other record's loss would make room for it.
            self.drop(record)
        else:
            self.grow(record, amount)

    def _first_to_go(self, tenant: str) -> Holding:
        return self._by_age[tenant][0]


def _size(pieces: list[bytes]) -> int:
    return sum(map(len, pieces)) + _BYTES_PER_PIECE * len(pieces)
