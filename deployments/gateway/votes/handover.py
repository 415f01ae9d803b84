"""Deliver the winning sample, as if it had been the request's only stream."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace

from cluster.messages import LoopReport
from cluster.stream import Deliver, Delta
from deployments.adaptive.splice import join
from deployments.gateway.votes.held import one_by_one
from deployments.gateway.votes.sample import Sample

_OPENING_TOKENS = 8
"""Enough for the opening marker and the white space round it."""


class Handover:
    def __init__(
        self,
        winner: Sample,
        samples: Sequence[Sample],
        of_prompt: Delta | None,
        until_read: Callable[[int], Awaitable[None]] | None,
    ) -> None:
        """`of_prompt` is the vote's first delta, which says what the prefill found and cost.

        With `until_read`, the reply's tokens each make a chunk of their own.
        """
        self._winner, self._samples, self._of_prompt = winner, samples, of_prompt
        self._until_read = until_read
        self._began_at, self._position = time.time(), 0
        winner.is_released = True

    async def deliver_held(self, deliver: Deliver) -> None:
        held = self._winner.held
        while held:
            for delta in self._pieces_of(held.take()):
                if self._of_prompt:
                    (delta,), self._of_prompt = join([], delta, self._of_prompt), None
                # The front end's series should show the tokens as the client gets them.
                delta.timestamp = max(delta.timestamp, self._began_at)
                delta.report = self._report()
                self._position += len(delta.output.new_token_ids)
                is_last = delta.output.finished
                deliver(delta)
                if is_last:
                    return
                await (self._until_read(self._position) if self._until_read else asyncio.sleep(0))

    def _pieces_of(self, delta: Delta) -> Iterable[Delta]:
        """The thinking may go in runs, apart from its two ends."""
        if self._until_read is None:
            return [delta]
        if self._position < _OPENING_TOKENS:
            return one_by_one(delta)
        return one_by_one(delta, self._winner.text.end_of_thinking - 1 - self._position)

    def _report(self) -> LoopReport | None:
        """The winner's, with what early exit spent on all the samples."""
        if self._winner.held:
            return None  # Only the last one is read.
        reports = [r for each in self._samples for r in (*each.lost_reports, each.report) if r]
        if not reports:
            return None
        return replace(
            self._winner.report or LoopReport(),
            probes=sum(each.probes for each in reports),
            probe_tokens=sum(each.probe_tokens for each in reports),
            prefill_tokens=sum(each.prefill_tokens for each in reports),
            discarded_tokens=sum(each.discarded_tokens for each in reports),
            probe_latencies=tuple(s for each in reports for s in each.probe_latencies),
        )
