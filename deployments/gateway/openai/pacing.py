"""Merge tokens into fewer chunks once a Gateway has many to send.

A chunk costs many times what a token does, above all as a Ray message to Serve's proxy. Without
a limit, a busy Gateway spends its core on them and its streams fall behind the engines.
"""

import time
from collections.abc import Callable
from typing import Any

from vllm.outputs import CompletionOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.output_processor import RequestOutputCollector

from cluster.wakeup import Wakeup

MAX_HOLD_S = 0.5
"""No token waits longer than this to be merged, whatever the load."""

_BURST_S = 0.25


class ChunkBudget:
    """A rate limit on chunks, shared by all streams. Below the rate, no stream waits."""

    def __init__(self, chunks_per_s: float) -> None:
        self._spacing_s = 1 / chunks_per_s
        self._last_turn = -float("inf")

    def next_turn(self, now: float) -> float:
        """Count a chunk sent at `now`, and return when its stream may send another."""
        turn = max(self._last_turn, now - _BURST_S) + self._spacing_s
        self._last_turn = min(turn, now + MAX_HOLD_S)
        return self._last_turn


def may_merge(params: SamplingParams) -> bool:
    """With `n>1`, one choice's first token would wait for another's turn."""
    return (
        params.output_kind is RequestOutputKind.DELTA
        and params.n == 1
        and params.stream_interval is None
    )


class PacedCollector(RequestOutputCollector):
    """Delays a stream's reader. vLLM then merges the tokens that have not yet been read.

    The first token, the last and an error are never held. Nor is anything without a `budget`.
    """

    def __init__(self, output_kind: RequestOutputKind, request_id: str) -> None:
        super().__init__(output_kind, request_id)
        self.budget: ChunkBudget | None = None
        self.on_finish: Callable[[CompletionOutput], None] | None = None
        """Gets each choice's last output, in the reader's task: a fault ends only one request."""
        self.cached_tokens: int | None = None
        """Those of the first output that was read, which are the ones that a reply states."""
        self._turn = -float("inf")
        self._changed = Wakeup()
        self._was_read: Wakeup | None = None
        self._is_holding = self._has_ended = False
        self._error: Exception | None = None

    def put(self, output: Any) -> None:
        failed = isinstance(output, Exception)
        if failed and self.output is not None:
            self._error = output  # vLLM would replace the held tokens with the error.
        else:
            super().put(output)
        self._has_ended |= failed or output.finished
        if self._has_ended or not self._is_holding:
            self._changed.wake()

    async def until_read(self) -> None:
        """Wait until the reader has taken what was put, so that the next is not merged with it."""
        while self.output is not None:
            self._was_read = Wakeup()
            await self._was_read.wait()

    def get_nowait(self) -> None:
        """Returns nothing, so that vLLM calls `get`."""

    async def get(self) -> Any:
        if self.budget and not self._has_ended and (wait_s := self._turn - time.monotonic()) > 0:
            self._is_holding = True
            await self._changed.wait_at_most(wait_s)
            self._is_holding = False
        while self.output is None:
            await self._changed.wait()
        output = super().get_nowait()
        if self._was_read is not None:
            self._was_read.wake()
        if self.cached_tokens is None:
            self.cached_tokens = output.num_cached_tokens
        if self._error is not None:
            super().put(self._error)
        if self.budget is not None:
            self._turn = self.budget.next_turn(time.monotonic())
        if self.on_finish is not None:
            for choice in output.outputs:
                if choice.finish_reason:
                    self.on_finish(choice)
        return output
