"""Find a stored response on whichever Gateway holds it, and read it a page at a time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from cluster.stream import GenerationFailed
from cluster.transport.rpc import Args, Peer, PeerLost, Reply
from deployments.gateway.http.reporting.peers import Peers
from deployments.gateway.responses.record import Head, Key, Page, Part, Record
from deployments.gateway.responses.store import LONGEST_WAIT_S, Store

TIMEOUT_S = 5
NO_ANSWER = (TimeoutError, PeerLost, GenerationFailed)
_RETRY_S = 0.1


class OutOfReach(Exception):
    """The response may exist, but cannot be read now."""

    def __init__(self, key: Key, why: str = "may be on a Gateway that does not answer") -> None:
        super().__init__(f"The response '{key.id:.200}' {why}. Retry the request.")


class Changed(OutOfReach):
    def __init__(self, key: Key) -> None:
        super().__init__(key, "was dropped or replaced while it was read")


class Found(NamedTuple):
    head: Head
    holder: Peer[Any] | None
    """None for this Gateway."""


class Finder:
    def __init__(self, store: Store, peers: Peers | None) -> None:
        """Without `peers`, it asks no other Gateway."""
        self._store, self._peers = store, peers

    async def find(self, key: Key) -> Found | None:
        """None only if every Gateway has said that it has no such response."""
        try:
            async with asyncio.timeout(TIMEOUT_S):
                while True:
                    # If a Gateway has just left, another one has its responses by now.
                    with suppress(PeerLost, GenerationFailed):
                        return await self._ask_all(key)
                    await asyncio.sleep(_RETRY_S)
        except TimeoutError:
            raise OutOfReach(key) from None

    async def use(self, key: Key, read: Callable[[Found], Awaitable[Reply]]) -> Reply | None:
        """Find a response and `read` it. A background response may finish between the two."""
        with suppress(Changed):
            return await read(found) if (found := await self.find(key)) else None
        return await read(found) if (found := await self.find(key)) else None

    async def pages(self, found: Found, part: Part) -> AsyncIterator[list[bytes]]:
        """Follows a response that moves to another Gateway meanwhile. No page is empty."""
        start = 0
        while True:
            found, page = await self._read(found, part, start)
            if page.pieces:
                yield page.pieces
            if page.is_last:
                return
            start += len(page.pieces)
            await asyncio.sleep(0)

    async def whole(self, found: Found, part: Part) -> list[bytes]:
        return [piece async for page in self.pages(found, part) for piece in page]

    async def cancel(self, found: Found) -> Found:
        try:
            head = await self._call(found, Store.cancel_response, found.head)
        except NO_ANSWER:
            raise OutOfReach(found.head.key) from None
        if head is None:
            raise Changed(found.head.key)
        return Found(head, found.holder)

    async def forget_elsewhere(self, record: Record) -> None:
        """Make `record` the only one with its id. A slow Gateway gets the call all the same."""
        calls = (
            peer.call(Store.forget_older_response, record.key, record.made_at)
            for peer in (self._peers.others().values() if self._peers else ())
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_WAIT_S):
                await asyncio.gather(*calls, return_exceptions=True)

    async def _ask_all(self, key: Key) -> Found | None:
        """Returns at the first Gateway that has it, so a slow one delays only its own responses."""
        if head := await self._store.find_response(key):
            return Found(head, None)
        if not self._peers:
            return None
        lacks_answers, others = self._peers.has_unlinked(), self._peers.others().values()
        asked = {asyncio.create_task(p.call(Store.find_response, key)): p for p in others}
        try:
            while asked:
                done, _ = await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
                failed = [task for task in done if task.exception()]
                lacks_answers |= bool(failed)
                for task in done:
                    peer = asked.pop(task)
                    if task not in failed and (head := task.result()):
                        return Found(head, peer)
        finally:
            for task in asked:
                task.cancel()
        if lacks_answers:
            raise PeerLost
        return None

    async def _read(self, found: Found, part: Part, start: int) -> tuple[Found, Page]:
        head = found.head
        try:
            try:
                page = await self._call(found, Store.read_response, head, part, start)
            except PeerLost:
                if not (moved := await self.find(head.key)):
                    raise OutOfReach(head.key, "was lost with its Gateway") from None
                found = Found(head, moved.holder)
                page = await self._call(found, Store.read_response, head, part, start)
        except NO_ANSWER:
            raise OutOfReach(head.key) from None
        if page is None:
            raise Changed(head.key)
        return found, page

    async def _call(
        self, found: Found, method: Callable[[Store, *Args], Awaitable[Reply]], *args: *Args
    ) -> Reply:
        if found.holder is None:
            return await method(self._store, *args)
        async with asyncio.timeout(LONGEST_WAIT_S + TIMEOUT_S):
            return await found.holder.call(method, *args)
