"""For an audit, write the answer that the client would have got after a cut.

It is written by the code of a real exit, but after the reply has ended, and as background work.
"""

import asyncio
import logging
from dataclasses import dataclass, field, replace

from cluster.stream import Deliver, Delta, GenerationFailed, GenerationRequest, TokenSource
from deployments.adaptive.chain import Chain
from deployments.adaptive.early_exit import answer_after_exit
from deployments.adaptive.prober import Backend
from deployments.adaptive.questions import ProbeRefused, prefill_of, raise_if_aborted
from scheduler_plugin.hints import Lane

logger = logging.getLogger("ray.serve")

MOST_AT_ONCE = 256
_TO_FINISH = 3
"""An answer must begin within a probe's timeout, and then end within this many more."""


@dataclass
class Writing:
    """What has been written for one answer, and what that has cost."""

    token_ids: list[int] = field(default_factory=list)
    """What the client would have got after the cut, with the tokens that close the thinking."""
    discarded: int = 0
    """The start of an answer that had to be asked for again."""
    is_finished: bool = False
    generated: int = 0
    prefill: int = 0


class AnswerWriter:
    """A saturated server runs no background work, so the answers are bounded in number and time."""

    def __init__(self) -> None:
        self._limits: set[asyncio.Timeout] = set()
        self._is_stopped = False

    @property
    def running(self) -> int:
        return len(self._limits)

    def stop(self) -> None:
        """Give up all answers, and begin no more. A drain must wait only for clients."""
        self._is_stopped = True
        for limit in self._limits:
            if not limit.expired():
                limit.reschedule(0)

    async def write(
        self,
        backend: Backend,
        request: GenerationRequest,
        chain: Chain,
        position: int,
        engine: str | None,
    ) -> Writing:
        """The answer after a cut at `position` in `chain`, as far as it has got."""
        assert request.adaptive is not None
        writing, timeout_s = Writing(), request.adaptive.probe_timeout_s or backend.probe_timeout_s
        if self._is_stopped or self.running >= MOST_AT_ONCE:
            return writing
        backend = replace(backend, source=_InBackground(backend.source, writing))
        request, main = request.continued(f"{request.id}-audit", []), _EndedStream(position, engine)

        def receive(delta: Delta) -> None:
            writing.token_ids += delta.output.new_token_ids

        self._limits.add(limit := asyncio.timeout(timeout_s))
        try:
            async with limit, answer_after_exit(backend, request, chain, main) as answer:
                if not self._is_stopped:
                    limit.reschedule(asyncio.get_running_loop().time() + _TO_FINISH * timeout_s)
                writing.discarded = answer.discarded_tokens
                await answer.stream(receive)
            writing.is_finished = True
        except (TimeoutError, GenerationFailed, ProbeRefused) as error:
            logger.debug("The audit of %s wrote no answer: %r", request.id, error)
        finally:
            self._limits.remove(limit)
        return writing


@dataclass
class _EndedStream:
    """The client's request has ended, so there is nothing to hold back or to hand over."""

    position: int
    engine: str | None
    held_tokens: int = 0
    first_if_held: Delta | None = None

    async def close(self) -> None:
        pass


@dataclass(frozen=True)
class _InBackground:
    """Sends a continuation as background work, which has no claim on a slot, and counts it."""

    source: TokenSource
    writing: Writing

    async def generate(self, request: GenerationRequest, deliver: Deliver) -> None:
        def receive(delta: Delta) -> None:
            self.writing.generated += len(delta.output.new_token_ids)
            self.writing.prefill += prefill_of(delta.output)
            raise_if_aborted(delta.output)
            deliver(delta)

        await self.source.generate(
            replace(request, lane=Lane.NORMAL, parent=None, deadline=None, is_background=True),
            receive,
        )
