"""One sample of a vote: a request of its own, whose deltas are held."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import msgspec
from vllm.v1.engine import FinishReason

from cluster.messages import LoopReport
from cluster.routing.failover import CANNOT_CONTINUE
from cluster.stream import Delta, GenerationFailed, GenerationRequest, TokenSource
from deployments.adaptive.votes.options import seed_of_sample
from deployments.gateway.votes.held import HeldDeltas
from deployments.gateway.votes.reading import SampleText, Spent

SAMPLE_NUMBER = "thinkserve_sample"
"""In a sample's `extra_args`. A pool knows a retry by its options, so each sample's must differ."""

_MOST_RESTARTS = 2


class _FoundStopString(Exception):
    """Ends the engine's stream."""


def request_for_sample(request: GenerationRequest, index: int) -> GenerationRequest:
    sample = request.continued(f"{request.id}-sample-{index}", [])
    params = sample.core.sampling_params
    params.extra_args = {**(params.extra_args or {}), SAMPLE_NUMBER: index}
    if params.seed is not None:
        params.seed = seed_of_sample(params.seed, index)
    if index:
        # The autopilot times a request's wait from its arrival.
        sample.core.arrival_time = time.time()
        if params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None:
            # The first sample has them, and asking again would bypass the prefix cache.
            params.prompt_logprobs = params.prompt_logprob_token_ids = None
            params.skip_reading_prefix_cache = False
    return sample


class Sample:
    def __init__(
        self,
        source: TokenSource,
        request: GenerationRequest,
        new_text: Callable[[], SampleText],
        on_delta: Callable[["Sample", Delta], None],
    ) -> None:
        """Starts at once. If `on_delta` raises, the sample fails."""
        self.request = request
        self._source, self._new_text, self._on_delta = source, new_text, on_delta
        self.text, self.held = new_text(), HeldDeltas()
        self.report: LoopReport | None = None
        self.lost_reports: list[LoopReport] = []
        self.lost = Spent()
        """What it had generated when it had to start again."""
        self.is_released = False
        """Whether the client may have some of it, so that it cannot start again."""
        self.ending: FinishReason | None = None
        self.task = asyncio.create_task(self._run())

    @property
    def has_run_out(self) -> bool:
        return self.ending is FinishReason.LENGTH and self.text.stop_string is None

    @property
    def was_rescued(self) -> bool:
        """Whether early exit closed its thinking at the token limit. Its reply would say so."""
        return self.report is not None and self.report.reason == "max_tokens"

    @property
    def _has_stop_token(self) -> bool:
        return self.ending is FinishReason.STOP and self.text.stop_string is None

    @property
    def is_broken(self) -> bool:
        """Whether the engine gave it up, as when its grammar came to a dead end."""
        return self.ending in (FinishReason.ERROR, FinishReason.ABORT)

    def reply(self) -> str:
        return self.text.reply(self._has_stop_token).strip()

    def answer(self) -> str:
        return "" if self.is_broken else self.text.answer(self.has_run_out, self._has_stop_token)

    async def _run(self) -> None:
        """A pool cannot continue a request with a seed or a grammar, but a sample can start again.

        It does so as a client's retry would, and so stays in the quarantine that it was in.
        """
        first = self.request
        for restarts in range(_MOST_RESTARTS + 1):
            try:
                with suppress(_FoundStopString):
                    await self._source.generate(self.request, self._receive)
                return
            except GenerationFailed as failure:
                may_restart = restarts < _MOST_RESTARTS and not self.is_released
                if not (may_restart and failure.message.startswith(CANNOT_CONTINUE)):
                    raise
            self.lost = self.lost.plus(self.text.spent)
            self.lost_reports += [self.report] if self.report else []
            self.text, self.held, self.report = self._new_text(), HeldDeltas(), None
            self.request = replace(first.continued(f"{first.id}-{restarts + 1}", []), engine=None)
            self.request.core.arrival_time = time.time()

    def _receive(self, delta: Delta) -> None:
        output = delta.output
        self.text.add(output.new_token_ids, output.finish_reason is FinishReason.STOP)
        self.report = delta.report or self.report
        self._on_delta(self, delta)
        has_stop_string = self.text.stop_string is not None
        if has_stop_string and output.finish_reason is None:
            # vLLM will find the same stop string in this delta, and give that as the reason.
            # It is a copy, as a link that saw its own delta finish would not abort the request.
            output = msgspec.structs.replace(output, finish_reason=FinishReason.LENGTH)
            delta = replace(delta, output=output)
        self.ending = output.finish_reason
        self.held.add(delta)
        if has_stop_string:
            raise _FoundStopString
