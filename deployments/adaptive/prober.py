"""Probes: short side requests that ask the model what its answer would be if it stopped now."""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import dataclass, field, replace

from cluster.messages import ExitReason, LoopReport
from cluster.reader import Reader
from cluster.stream import Delta, GenerationFailed, GenerationRequest, TokenSource
from deployments.adaptive.chain import Chain
from deployments.adaptive.diagnosis import Diagnosis
from deployments.adaptive.kind_asker import KindAsker
from deployments.adaptive.methods import Probe, WholeAnswer, method_for
from deployments.adaptive.questions import (
    ProbeRefused,
    ShortQuestion,
    WholeQuestion,
    prefill_of,
    raise_if_aborted,
)
from deployments.adaptive.schedule import CacheLayout, Schedule
from deployments.adaptive.splice import as_asked
from deployments.adaptive.under_load import Shedding, UnderLoad, exit_at, is_cut_by
from deployments.adaptive.vocabulary import Vocabulary
from scheduler_plugin.hints import Lane

logger = logging.getLogger("ray.serve")

_PREFILL_SLACK_TOKENS = 256
"""Some attention models cannot start from a copy of a block, and compute up to one again."""


@dataclass(frozen=True, slots=True)
class Backend:
    """The model being served. All requests share it."""

    source: TokenSource
    vocabulary: Vocabulary
    max_model_len: int
    probe_timeout_s: float
    kinds: KindAsker
    cache: CacheLayout = field(default_factory=CacheLayout)
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    shedding: Shedding = field(default_factory=Shedding)

    def token_limit(self, request: GenerationRequest) -> int:
        """The most tokens that `request` can generate."""
        context_left = self.max_model_len - len(request.core.prompt_token_ids)
        return min(request.core.sampling_params.max_tokens, context_left)


class Prober:
    """Schedules, sends and judges the probes of one request, and totals them in `report`."""

    def __init__(
        self,
        backend: Backend,
        request: GenerationRequest,
        chain: Chain,
        load: UnderLoad,
        report: LoopReport | None = None,
    ) -> None:
        """`report` holds what a draft has cost."""
        self._load = load
        self._backend = backend
        self._request = request
        self._chain = chain
        assert request.adaptive is not None  # Other requests bypass the loop.
        self._method = method_for(request.adaptive)
        self._question = (
            WholeQuestion(backend.vocabulary, self._method, chain, request.core.sampling_params)
            if isinstance(self._method, WholeAnswer)
            else ShortQuestion(backend.vocabulary, self._method)
        )
        prompt_tokens = len(request.core.prompt_token_ids)
        suffix_tokens = len(self._question.suffix(0))
        self._schedule = Schedule(self._method, suffix_tokens, prompt_tokens, backend.cache)
        self._refusals: list[str] = []
        self._context_left = backend.max_model_len - prompt_tokens
        self._timeout_s = request.adaptive.probe_timeout_s or backend.probe_timeout_s
        self._max_tokens = backend.token_limit(request)
        self._last_sent_report: LoopReport | None = None
        self._last_reply: list[Delta] = []
        self.report = report or LoopReport()
        for earlier in request.progress.reports if request.progress else ():
            self.report = earlier
            if (probe := earlier.last_probe) and probe.position > self._schedule.last_at:
                self._schedule.record(probe)
        chain.is_over |= self.report.kind == "open"

    def is_probe_point(self, position: int) -> bool:
        """Whether to probe here. This runs for every token, so the cheap tests come first."""
        chain, schedule = self._chain, self._schedule
        if not (schedule.is_due(position) and chain.is_thinking_at(position)):
            return False
        options = self._method.options
        if not (options.may_settle or is_cut_by(self._load.cut, options)):
            return False
        return (
            schedule.is_probe_point(position, chain.text_before(position), chain.text_at(position))
            and not chain.splits_character(position)
            and self.fits(position)
        )

    def fits(self, position: int) -> bool:
        """Whether the budget and the token limits leave room for a probe here, and for an exit."""
        context_left = self._context_left - position - len(self._question.suffix(position))
        has_room_to_exit = position + len(self._chain.closing(position)) < self._max_tokens
        return has_room_to_exit and 0 < self._schedule.allowance(position) <= context_left

    async def ask(self, position: int, engine: str | None) -> Probe | None:
        """Probe at `position`. None if the engine refuses.

        A probe that fails or times out comes back with no answer.
        """
        earlier_prefill = self.report.prefill_tokens
        try:
            if self._lacks_evidence:
                await self._ask_for_kind(engine)
        except ProbeRefused as refusal:
            self._postpone(position, refusal, self.report.prefill_tokens - earlier_prefill)
            return None
        if self._lacks_evidence:
            return Probe(position, cost=0, failed=True)
        return await self._send_probe(position, engine)

    def judge(self, probe: Probe) -> ExitReason | None:
        """Record `probe`, and say why the thinking ends there, if it does."""
        self._schedule.record(probe)
        if self._lacks_evidence:  # No probe was sent. The question waits as a failed probe would.
            return None
        probes = self._schedule.probes
        confidence = float(self._method.confidence(probes))
        self.report = replace(self.report, confidence=confidence, last_probe=probe)
        options = self._method.options
        if options.audit or not (exit := exit_at(probes, options, self._load.cut)):
            return None
        self.report = replace(self.report, threshold=exit.threshold)
        return exit.reason

    def take_answer(self) -> list[Delta]:
        """The last probe's reply, if the client can have it as it is. It then is no probe cost."""
        reply, probe = self._last_reply, self.report.last_probe
        if not (self._question.is_deliverable and probe and reply and reply[-1].output.finished):
            return []
        self.report = replace(self.report, probe_tokens=self.report.probe_tokens - probe.cost)
        return [as_asked(self._request, delta) for delta in reply]

    def note_exit(
        self, reason: ExitReason, position: int, discarded_tokens: int, prefill: int
    ) -> None:
        self._count_prefill(prefill)
        self.report = replace(
            self.report,
            exit="early",
            reason=reason,
            closed_at=position,
            discarded_tokens=self.report.discarded_tokens + discarded_tokens,
        )
        self._diagnose()

    def attach_report(self, delta: Delta) -> Delta:
        """Put the report on `delta` if it has changed since it was last sent."""
        if delta.output.finished and self.report.exit != "early":
            self._diagnose()
        if self.report is not self._last_sent_report:
            delta.report = self._last_sent_report = self.report
        return delta

    @property
    def _lacks_evidence(self) -> bool:
        """Whether nothing shows, so far, that one short answer is all that the request wants."""
        return self._method.options.asks_for_kind and self.report.kind != "short"

    async def _send_probe(self, position: int, engine: str | None) -> Probe | None:
        reply: list[tuple[int, float]] = []
        started, earlier_prefill = time.monotonic(), self.report.prefill_tokens
        refusal = None
        try:
            request = self._probe_request(position, engine)
            async with asyncio.timeout(self._timeout_s):
                probe = await self._read_reply(request, position, reply)
        except ProbeRefused as error:
            refusal = error
        except Exception as error:  # Whatever went wrong, the main request is still good.
            self._log_failure("A probe of", error)
            probe = Probe(position, cost=len(reply), failed=True)
        finally:  # A probe that is cancelled counts too.
            self._count_probe(len(reply), None if refusal else time.monotonic() - started)
        prefill = self.report.prefill_tokens - earlier_prefill
        if refusal:
            self._postpone(position, refusal, prefill + len(reply))
            return None
        return replace(probe, prefill=prefill)

    def _count_probe(self, reply_tokens: int, seconds: float | None) -> None:
        """A refused probe has no `seconds`, and only its tokens count."""
        report = replace(self.report, probe_tokens=self.report.probe_tokens + reply_tokens)
        if seconds is not None:
            latencies = (*report.probe_latencies, seconds)
            report = replace(report, probes=report.probes + 1, probe_latencies=latencies)
        self.report = report

    def _postpone(self, position: int, refusal: ProbeRefused, computed_tokens: int) -> None:
        self._refusals.append(refusal.reason)
        self._schedule.postpone(position, computed_tokens)

    async def _ask_for_kind(self, engine: str | None) -> None:
        opening = self._chain.token_ids[: self._chain.start]
        most_uncached = self._backend.cache.state_block + _PREFILL_SLACK_TOKENS
        try:
            kind = await self._backend.kinds.ask(
                self._request, opening, engine, self._timeout_s, self._count_prefill, most_uncached
            )
        except ProbeRefused:
            raise
        except Exception as error:
            self._log_failure("Asking for the kind of", error)
        else:
            self.report = replace(self.report, kind=kind)
            self._chain.is_over |= kind == "open"

    def _count_prefill(self, tokens: int) -> None:
        if tokens:
            self.report = replace(self.report, prefill_tokens=self.report.prefill_tokens + tokens)

    def _log_failure(self, what: str, error: Exception) -> None:
        # An engine's loss is logged once, by that engine.
        is_lost = isinstance(error, GenerationFailed) and error.kind == "unavailable"
        level = logging.DEBUG if is_lost else logging.WARNING
        logger.log(level, "%s %s failed: %r", what, self._request.id, error)

    def _diagnose(self) -> None:
        options = self._method.options
        diagnosis = self._backend.diagnosis
        if not options.audit and (
            warning := diagnosis.record(options, self.report, self._refusals, self._request.tenant)
        ):
            logger.warning(warning)

    def _probe_request(self, position: int, engine: str | None) -> GenerationRequest:
        """Keep the prompt, LoRA and cache salt, so that the prefix cache hits."""
        tokens = [*self._chain.token_ids[:position], *self._question.suffix(position)]
        probe_id = f"{self._request.id}-probe-{self.report.probes + len(self._refusals)}"
        probe = self._request.continued(probe_id, tokens)
        return replace(
            self._question.sampled(probe, self._schedule.allowance(position)),
            lane=Lane.PROBE,
            engine=engine,
            parent=self._request.id,
            max_prefill=self._schedule.prefill_at(position) + _PREFILL_SLACK_TOKENS,
            adaptive=None,
        )

    async def _read_reply(
        self, request: GenerationRequest, position: int, reply: list[tuple[int, float]]
    ) -> Probe:
        """Fill `reply` token by token, so that the result does not depend on the deltas' sizes."""
        probe, self._last_reply = Probe(position, cost=0), []
        async with Reader(self._backend.source, request) as stream:
            async for delta in stream:
                self._last_reply.append(delta)
                output = delta.output
                self._count_prefill(prefill_of(output))
                raise_if_aborted(output)
                for row, token_id in enumerate(output.new_token_ids):
                    reply.append((token_id, float(output.new_logprobs.logprobs[row, 0])))
                    probe, is_complete = self._question.read(position, reply)
                    if is_complete:
                        return probe
        return probe
