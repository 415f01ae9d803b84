"""The client's own request, which keeps generating while a probe holds its tokens back."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Self, TypeVar

from cluster.mailbox import Wakeup
from cluster.messages import Probe
from cluster.stream import Delta, Shortcut
from deployments.adaptive.chain import Chain
from deployments.adaptive.splice import split

T = TypeVar("T")

_PROBE_ATTEMPTS = 3
_STALL_S = 1


class MainStream:
    """Buffers the engine's stream, and releases it to the client up to the next probe point."""

    def __init__(
        self,
        stream: AsyncGenerator[Delta, None],
        chain: Chain,
        on_step: Callable[[Delta], None] = lambda delta: None,
    ) -> None:
        self._on_step = on_step
        self._stream = stream
        self._chain = chain
        self._held: deque[Delta] = deque()
        self._changed = Wakeup()
        self.position = len(chain.token_ids)
        """How many tokens have been released to the client."""
        self.engine: str | None = None
        """The engine that runs the request now, and so holds its KV cache."""
        self._sent_as: str | None = None
        self._longest_pause_s = 0.0
        self._heard_at = time.monotonic()

    async def __aenter__(self) -> Self:
        self._reader = asyncio.create_task(self._read())
        self._reader.add_done_callback(self._on_end)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await _cancel(self._reader)

    @property
    def held_tokens(self) -> int:
        return len(self._chain.token_ids) - self.position

    @property
    def first_if_held(self) -> Delta | None:
        """The stream's first delta, which describes the prompt, if nothing has been released."""
        return self._held[0] if self._held and not self.position else None

    async def has_more(self) -> bool:
        """Wait for a delta or the end. If the stream failed, raise once nothing is held."""
        while not self._held and not self._reader.done():
            await self._changed.wait()
        if not self._held:
            self._reader.result()
        return bool(self._held)

    def release(self, is_probe_point: Callable[[int], object]) -> Delta | None:
        """The next delta, cut short at a probe point. None if `position` is a probe point."""
        delta = self._held[0]
        size = len(delta.output.new_token_ids)
        for offset in range(size):
            if is_probe_point(self.position + offset):
                if offset == 0:
                    return None
                head, self._held[0] = split(delta, offset)
                self.position += offset
                return head
        self.position += size
        return self._held.popleft()

    def pass_on(
        self, delta: Delta, shortcut: Shortcut | None, is_probe_point: Callable[[int], object]
    ) -> None:
        """Release a plain delta through `shortcut` at once, or hold it as any other."""
        self._follow(delta)
        # With nothing held, no probe runs, so the only wait is that of `has_more`.
        if shortcut and not self._held and self._changed.is_awaited:
            positions = range(self.position, len(self._chain.token_ids))
            if not any(map(is_probe_point, positions)):
                self.position = positions.stop
                return shortcut(delta)
        return self._hold(delta)

    async def probe(self, ask: Callable[[int, str | None], Awaitable[Probe]]) -> Probe | None:
        """Probe at `position`, unless the thinking ends first.

        A probe that failed along with its engine is sent again, so a fault does not move the exit.
        """
        for _ in range(_PROBE_ATTEMPTS):
            sent_as, asked_at, self._longest_pause_s = self._sent_as, time.monotonic(), 0
            probe = await self.while_thinking(ask(self.position, self.engine))
            if probe is None or not probe.failed:
                break
            took_s = time.monotonic() - asked_at
            await self.keeps_thinking_for(self.held_tokens + 1)
            had_stalled = self._longest_pause_s > max(_STALL_S, took_s / 2)
            if self._sent_as == sent_as and not had_stalled:
                break
        return probe

    async def while_thinking(self, work: Awaitable[T]) -> T | None:
        """The result of `work`. If the thinking ends first, cancel `work` and return None."""
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: self._changed.wake())
        try:
            while not task.done() and not self._chain.is_over:
                await self._changed.wait()
            return None if self._chain.is_over else task.result()
        finally:
            await _cancel(task)

    async def keeps_thinking_for(self, tokens: int) -> bool:
        """Wait to see whether the thinking lasts at least `tokens` tokens beyond `position`."""
        while self.held_tokens < tokens and not self._chain.is_over:
            await self._changed.wait()
        return not self._chain.is_over

    async def hold_until(self, is_decided: Callable[[], object]) -> None:
        """Release nothing until `is_decided`, or until the stream ends."""
        while not is_decided() and not self._reader.done():
            await self._changed.wait()

    async def _read(self) -> None:
        async with aclosing(self._stream) as stream:
            async for delta in stream:
                self.engine, self._sent_as = delta.engine, delta.output.request_id
                self._follow(delta)
                self._chain.is_over |= delta.output.finished
                self._hold(delta)

    def _follow(self, delta: Delta) -> None:
        before, self._heard_at = self._heard_at, time.monotonic()
        self._longest_pause_s = max(self._longest_pause_s, self._heard_at - before)
        self._chain.extend(delta.output.new_token_ids)
        self._on_step(delta)

    def _hold(self, delta: Delta) -> None:
        self._held.append(delta)
        self._changed.wake()

    def _on_end(self, reader: asyncio.Task[None]) -> None:
        self._chain.is_over = True
        self._changed.wake()


async def _cancel(task: asyncio.Future[T]) -> None:
    """Cancel `task` and wait for its clean-up, which goes on even if we are cancelled too."""
    task.cancel()
    await asyncio.shield(asyncio.gather(task, return_exceptions=True))
