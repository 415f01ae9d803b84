"""A stored response. It is kept as bytes, so its size is known and it needs no model."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from deployments.gateway.memory import Holding

PAGE_BYTES = 2**18
"""About the most that one message between Gateways holds, so that none holds up a link."""
END_OF_EVENT = b"\n\n"
UNFINISHED = "queued"
"""vLLM's status for a background response, from its start to its end."""

Part = Literal["reply", "history", "events"]
"""The response's JSON, what a follow-up needs, and the stream of a background response."""


class Key(NamedTuple):
    tenant: str
    """Its `Tenant.owner`."""
    id: str


class Head(NamedTuple):
    """What a Gateway tells another about a record."""

    key: Key
    made_at: float
    """By the wall clock. It tells apart the responses to which a client gave one id."""
    status: str
    reply_bytes: int
    has_events: bool


class Page(NamedTuple):
    pieces: list[bytes]
    is_last: bool


class Record(Holding):
    def __init__(self, key: Key, made_at: float, forget: Callable[["Record"], None]) -> None:
        super().__init__(key.tenant)
        self.key, self.made_at, self._forget = key, made_at, forget
        self.status = UNFINISHED
        self.parts: dict[Part, list[bytes]] = {}
        self.running: Running | None = None
        self.expiry: asyncio.TimerHandle | None = None
        self.arriving_from = ""
        """The Gateway that has yet to send the rest. Until then, nobody finds the record."""

    @property
    def head(self) -> Head:
        reply_bytes = sum(map(len, self.parts["reply"]))
        return Head(self.key, self.made_at, self.status, reply_bytes, "events" in self.parts)

    def page(self, part: Part, start: int) -> Page:
        pieces, end, size = self.parts[part], start, 0
        while end < len(pieces) and size < PAGE_BYTES:
            size += len(pieces[end])
            end += 1
        may_grow = part == "events" and self.running is not None
        return Page(pieces[start:end], end == len(pieces) and not may_grow)

    def on_eviction(self) -> None:
        self._forget(self)


class Running:
    """The task that makes a background response."""

    def __init__(self, task: asyncio.Task[None], reply_as: Callable[[str], list[bytes]]) -> None:
        """`reply_as` gives the reply with a status, for a response that ends with no output."""
        self.task, self.reply_as = task, reply_as
        self.changed = asyncio.Event()

    def wake_readers(self) -> None:
        self.changed.set()
        self.changed.clear()

    def cancel(self) -> None:
        # A task that is cancelled before its first step would run none of its `finally` blocks.
        self.task.get_loop().call_soon(self.task.cancel)


def in_pieces(data: Iterable[bytes]) -> list[bytes]:
    return [each[at : at + PAGE_BYTES] for each in data for at in range(0, len(each), PAGE_BYTES)]


def pieces_of_event(event: bytes) -> list[bytes]:
    """Only the last ends with `END_OF_EVENT`, which is how a reader counts events."""
    pieces = in_pieces([event])
    if len(pieces[-1]) < len(END_OF_EVENT):
        pieces[-2:] = [b"".join(pieces[-2:])]
    return pieces
