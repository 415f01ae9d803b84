"""Cheaper stand-ins for asyncio's `Event` and `Queue`, for the waits that every token causes.

On Python 3.11, asyncio's own look up the running loop at each wait, which is a system call.
These serve one waiting task, on the loop where they were made.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Wakeup:
    """It keeps no state: a `wake` with nobody waiting is lost, so check a condition first."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_awaited(self) -> bool:
        return self._waiter is not None and not self._waiter.done()

    def wait(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter

    def wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    async def wait_at_most(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self.wake)
        try:
            await self.wait()
        finally:
            timer.cancel()


class Mailbox(Generic[Item]):
    def __init__(self) -> None:
        self.shortcut: Callable[[Item], None] | None = None
        """Does the reader's work for an item that is offered, which saves waking its task."""
        self._items: deque[Item] = deque()
        self._arrival = Wakeup()
        self._failure: Exception | None = None

    @property
    def is_empty(self) -> bool:
        return not self._items

    def put(self, item: Item) -> None:
        self._items.append(item)
        self._arrival.wake()

    def offer(self, item: Item) -> None:
        """Items stay in order, as the shortcut is open only while the reader waits for the next."""
        if self.shortcut is None or not self._arrival.is_awaited:
            return self.put(item)
        try:
            return self.shortcut(item)
        except Exception as error:  # It is the reader's, and the caller serves many other readers.
            self._failure = error
            return self._arrival.wake()

    async def get(self) -> Item:
        while not self._items:
            await self._arrival.wait()
            if self._failure is not None:
                raise self._failure
        return self._items.popleft()
