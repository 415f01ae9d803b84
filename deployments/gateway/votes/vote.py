"""One choice's vote: run the samples that the ballot wants, and deliver the one that wins.

The first sample starts alone. Once it has a token, its rank has the prompt cached and the others go
there. A prompt that crashes engines, or that they refuse, thus does so only once.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple, Protocol

from cluster.messages import VoteReason, VoteReport
from cluster.stream import Deliver, Delta, GenerationFailed, GenerationRequest, TokenSource
from cluster.wakeup import Wakeup
from deployments.adaptive.kind_asker import KindAsker
from deployments.adaptive.reading.final import NO_CALL, is_unchanged
from deployments.adaptive.vocabulary import Vocabulary
from deployments.adaptive.votes.options import VoteOptions, early_exit_for_samples
from deployments.adaptive.votes.rule import Ballot
from deployments.gateway.votes.handover import Handover
from deployments.gateway.votes.kind import can_be_asked_about, wants_short_answer
from deployments.gateway.votes.prose import with_commonest_box
from deployments.gateway.votes.reading import SampleText, Spent
from deployments.gateway.votes.sample import Sample, request_for_sample
from deployments.gateway.votes.series import VoteSeries

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike

logger = logging.getLogger("ray.serve")

_DELIVERY_S = 0.05
"""A vote ends this long before its deadline, so that the reply is in time."""


@dataclass(frozen=True, slots=True)
class VoteBackend:
    """What all of a Gateway's votes share."""

    source: TokenSource
    tokenizer: TokenizerLike
    vocabulary: Vocabulary
    kinds: KindAsker
    series: VoteSeries


class Host(Protocol):
    """What a vote needs of the Gateway that holds its choice."""

    until_read: Callable[[int], Awaitable[None]] | None
    """Waits until the client's stream has this many tokens. None if tokens may be merged."""

    def has_room(self) -> bool:
        """Whether the Gateway's limits allow one more sample."""

    def hold_places(self, samples: int) -> None:
        """Count this many samples, beside the choice itself, against those limits."""

    def check(self, delta: Delta) -> None:
        """Raise if `delta` is an engine's refusal."""


class _Result(NamedTuple):
    report: VoteReport
    spent: Spent
    spent_by_losers: Spent


class Vote:
    """A `TokenSource` for one choice."""

    gateway: Host

    def __init__(self, backend: VoteBackend, options: VoteOptions) -> None:
        self._backend, self._options = backend, options
        self.on_hold: Deliver | None = None
        """Gets each delta that is to be held, and raises if there is no room for it."""
        is_same = partial(is_unchanged, options.task.kind)
        self._ballot = Ballot(options.votes, options.rule, is_same)
        self._samples: list[Sample] = []
        self._running: dict[int, Sample] = {}
        self._finished: list[Sample] = []
        self._winner: Sample | None = None
        self._reason: VoteReason | None = None
        self._changed = Wakeup()
        self._of_prompt: Delta | None = None
        self._engine: str | None = None
        """The one that was heard from last, which has the prompt cached."""
        self._has_answers = options.task.is_known
        """Whether the request is known to have an answer that samples can vote on."""
        self._asking: asyncio.Task[bool] | None = None
        self._failure: BaseException | None = None
        """That of a sample, unless another has finished since."""
        self._started_at: list[float] = []
        self._quickest_s = math.inf
        """How long the quickest of the finished samples took."""
        self._result: _Result | None = None

    @property
    def report(self) -> VoteReport:
        if self._result:
            return self._result.report
        finished = len(self._finished)
        if self._reason == "open":  # It was released while it ran.
            finished = int(self._samples[0].ending is not None)
        return VoteReport(len(self._samples), finished, self._ballot.tally, self._reason)

    @property
    def spent(self) -> Spent:
        """All that has been generated so far."""
        if self._result:
            return self._result.spent
        return self.spent_by_losers.plus(self._winner.text.spent if self._winner else Spent())

    @property
    def spent_by_losers(self) -> Spent:
        if self._result:
            return self._result.spent_by_losers
        losers = [each.text.spent for each in self._samples if each is not self._winner]
        return reduce(Spent.plus, [*losers, *(each.lost for each in self._samples)], Spent())

    def running_and_waiting(self) -> tuple[int, int]:
        """How many of the open samples have a token, and how many have none yet."""
        running = sum(bool(each.text.chain.token_ids) for each in self._running.values())
        return running, len(self._running) - running

    async def generate(self, request: GenerationRequest, deliver: Deliver) -> None:
        self._request = replace(request, adaptive=early_exit_for_samples(request.adaptive))
        try:
            self._start_sample()
            winner = self._winner = await self._decide()
            self._abort(but=winner)
            handover = Handover(winner, self._samples, self._of_prompt, self.gateway.until_read)
            while not winner.task.done() or winner.held:
                await (handover.deliver_held(deliver) if winner.held else self._changed.wait())
            winner.task.result()
        finally:
            self._end()

    async def _decide(self) -> Sample:
        ballot, deadline = self._ballot, self._request.deadline
        while True:
            self._count_finished()
            left_s = math.inf if deadline is None else deadline - _DELIVERY_S - time.time()
            if ballot.is_decided and ballot.winner is not None:
                return self._leader(ballot.winner)
            if self._is_open():
                self._reason = "open"
                return self._samples[0]
            if left_s <= 0 and ballot.winner is not None:
                return self._best_so_far("deadline")
            if _is_fatal(self._failure):
                return self._best_so_far("failed")
            # A sample that could only be cut short by the deadline would vote with a guess.
            if left_s > (self._quickest_s if self._finished else 0):
                self._start_wanted_samples()
            if not self._running:
                return self._best_so_far("failed" if self._failure else "deadline")
            is_timed = 0 < left_s < math.inf
            await (self._changed.wait_at_most(left_s) if is_timed else self._changed.wait())

    def _count_finished(self) -> None:
        for index, sample in list(self._running.items()):
            if not sample.task.done() or self._ballot.is_decided:
                continue
            del self._running[index]
            if failure := sample.task.exception():
                self._failure = self._failure if _is_fatal(self._failure) else failure
                self._ballot.add("", index)
                continue
            self._failure = self._failure if _is_fatal(self._failure) else None
            self._finished.append(sample)
            self._quickest_s = min(self._quickest_s, time.time() - self._started_at[index])
            answer = sample.answer()
            self._has_answers |= bool(answer)
            self._ballot.add(answer, index, ran_out=sample.has_run_out or sample.was_rescued)
        self._hold_places()

    def _start_wanted_samples(self) -> None:
        """After a failure none is started until another has finished.

        A new sample is in no quarantine, and the request may be what kills the engines.
        """
        if self._failure or self._engine is None or not self._has_answers:
            return
        while len(self._samples) < self._ballot.started and not self._ballot.is_decided:
            if self._running and not self.gateway.has_room():
                break
            self._start_sample()

    def _start_sample(self) -> None:
        backend, index = self._backend, len(self._samples)
        request = replace(request_for_sample(self._request, index), engine=self._engine)
        new_text = partial(
            SampleText, request.core, self._options, backend.tokenizer, backend.vocabulary
        )
        sample = self._running[index] = Sample(backend.source, request, new_text, self._receive)
        sample.task.add_done_callback(self._on_done)
        self._samples.append(sample)
        self._started_at.append(time.time())
        self._hold_places()

    def _hold_places(self) -> None:
        self.gateway.hold_places(max(0, len(self._running) - 1))

    def _on_done(self, task: asyncio.Task[object]) -> None:
        # Reading a task's `CancelledError` frees its frames, which hold the vote in a cycle.
        with suppress(asyncio.CancelledError):
            if (error := task.exception()) and not isinstance(error, GenerationFailed):
                logger.error("A sample of a vote failed.", exc_info=error)
        self._changed.wake()

    def _receive(self, sample: Sample, delta: Delta) -> None:
        if self._result:  # A cancelled stream may deliver until its task has run again.
            return
        self.gateway.check(delta)
        if self.on_hold:
            self.on_hold(delta)
        self._engine = delta.engine
        if self._of_prompt is None:
            self._of_prompt = delta
            self._changed.wake()
        elif sample is self._winner or not (self._has_answers or self._asking):
            self._changed.wake()

    def _is_open(self) -> bool:
        """For a request of unknown kind, whether to release its first sample and have no vote.

        The model is asked, so that the other samples need not wait. If it does not say that there
        is a short answer, a request that asked for a vote still gets one if its first reply has an
        answer. One that did not ask is not held up for that.
        """
        if self._has_answers or self._finished or self._failure:
            return False
        if self._asking is None:
            if not can_be_asked_about(first := self._samples[0]):
                return False
            asking = wants_short_answer(self._backend.kinds, first, self._engine)
            self._asking = asyncio.create_task(asking)
            self._asking.add_done_callback(self._on_done)
        if not self._asking.done():
            return False
        self._has_answers = self._asking.result()
        if self._has_answers and (options := self._request.adaptive):
            self._request = replace(self._request, adaptive=replace(options, asks_for_kind=False))
        return not (self._has_answers or self._options.is_asked_for)

    def _leader(self, index: int) -> Sample:
        leader = self._samples[index]
        if self._options.task.kind == "tool_call" and self._ballot.leader == NO_CALL:
            return with_commonest_box([s for s in self._samples if s in self._finished]) or leader
        return leader

    def _best_so_far(self, reason: VoteReason) -> Sample:
        """The leader. With none, a sample that wrote a reply and ended it, if there is one."""
        if (leader := self._ballot.winner) is not None:
            self._reason = reason
            return self._leader(leader)
        usable = [each for each in self._finished if not each.is_broken]
        if self._failure and not usable:
            self._reason = "failed"
            raise self._failure
        self._reason = "no_answer"
        return min(usable or self._finished, key=lambda s: (not s.reply(), s.has_run_out))

    def _end(self) -> None:
        """Keep only the counts. The request's context holds this vote for some time yet."""
        self._abort()
        self._result = _Result(self.report, self.spent, self.spent_by_losers)
        tokens = self.spent.tokens, self.spent_by_losers.tokens
        self._backend.series.count_vote(self.report, self._winner is not None, *tokens)
        self._samples, self._finished = [], []
        self._winner = self._failure = self._asking = self._of_prompt = self.on_hold = None
        del self.gateway, self._request

    def _abort(self, but: Sample | None = None) -> None:
        for sample in self._running.values():
            if sample is not but:
                sample.task.cancel()
        self._running = {i: each for i, each in self._running.items() if each is but}
        self._hold_places()
        if self._asking:
            self._asking.cancel()


def _is_fatal(failure: BaseException | None) -> bool:
    return isinstance(failure, GenerationFailed) and failure.kind == "fatal"
