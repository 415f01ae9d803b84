"""Read a stream with `async for`, for code that must look at its deltas before it acts."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from typing import Any, Self

from cluster.stream import Deliver, Delta, GenerationRequest, TokenSource
from cluster.wakeup import Wakeup


class BackgroundStream(ABC):
    """Runs a request in the background. A subclass holds its deltas, or passes them on.

    Use it with `async with`: leaving the block aborts the request.
    """

    def __init__(self, source: TokenSource, request: GenerationRequest) -> None:
        self._source, self._request = source, request
        self._held: deque[Delta] = deque()
        self._changed = Wakeup()

    async def __aenter__(self) -> Self:
        self._running = asyncio.create_task(self._source.generate(self._request, self._receive))
        self._running.add_done_callback(self._on_end)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await cancel(self._running)

    @abstractmethod
    def _receive(self, delta: Delta) -> None: ...

    def _on_end(self, running: asyncio.Task[None]) -> None:
        self._changed.wake()


class Reader(BackgroundStream):
    """Holds a request's deltas until they are read."""

    _forward_to: Deliver | None = None

    @property
    def unread_tokens(self) -> int:
        return sum(len(delta.output.new_token_ids) for delta in self._held)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        """If the stream failed, this raises once every earlier delta has been read."""
        while not self._held and not self._running.done():
            await self._changed.wait()
        if self._held:
            return self._held.popleft()
        self._running.result()
        raise StopAsyncIteration

    async def forward(self, deliver: Deliver) -> None:
        """Deliver the deltas that have not been read, and then the rest as they come."""
        while self._held:
            deliver(self._held.popleft())
        self._forward_to = deliver
        await self._running

    def _receive(self, delta: Delta) -> None:
        if self._forward_to:
            self._forward_to(delta)
        else:
            self._held.append(delta)
            self._changed.wake()


async def cancel(task: asyncio.Future[Any]) -> None:
    """Cancel `task` and wait for its clean-up, which goes on even if we are cancelled too."""
    task.cancel()
    await asyncio.shield(asyncio.gather(task, return_exceptions=True))
