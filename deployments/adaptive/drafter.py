"""Try the answer before any thinking. The client gets nothing until the draft has been judged.

The request starts as usual, so a model that would not think is left alone. Once it opens its
thinking, the draft takes over its slot and its KV cache. If the draft is not kept, the thinking
takes them back.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from cluster.messages import Draft, LoopReport, Probe
from cluster.reader import Reader, cancel
from cluster.stream import Deliver, Delta, GenerationFailed, GenerationRequest
from deployments.adaptive.drafts import LONGEST_DRAFT, DraftJudge, closing_text, is_kept
from deployments.adaptive.early_exit import chain_for
from deployments.adaptive.prober import Backend, Prober
from deployments.adaptive.questions import prefill_of, raise_if_aborted
from deployments.adaptive.splice import (
    as_asked,
    can_restart_after_thinking,
    continuation,
    first_tokens,
    is_self_contained,
    join,
    to_be_judged,
)
from deployments.adaptive.under_load import UnderLoad
from scheduler_plugin.hints import Lane

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True, slots=True)
class Drafted:
    """The client's stream once its draft has been judged. It is a `TokenSource` for one request."""

    request: GenerationRequest
    """Under the id by which its engine knows it now."""
    report: LoopReport
    held: list[Delta]
    rest: Reader | None = None
    """None if the draft was kept, and `held` is the whole reply."""

    async def generate(self, request: GenerationRequest, deliver: Deliver) -> None:
        for delta in self.held:
            deliver(delta)
        if self.rest:
            await self.rest.forward(deliver)


def may_draft(backend: Backend, request: GenerationRequest) -> bool:
    options, params = request.adaptive, request.core.sampling_params
    return (
        bool(options and options.draft_threshold is not None and backend.vocabulary.markers)
        and not (request.progress or request.on_trial)
        and is_self_contained(params)
    )


@asynccontextmanager
async def draft_first(
    backend: Backend, request: GenerationRequest, load: UnderLoad
) -> AsyncIterator[Drafted]:
    async with AsyncExitStack() as streams:
        yield await _Drafter(backend, request, load, streams).run()


class _Drafter:
    def __init__(
        self, backend: Backend, request: GenerationRequest, load: UnderLoad, streams: AsyncExitStack
    ) -> None:
        options = request.adaptive
        assert options is not None and options.draft_threshold is not None
        self._options, self._threshold = options, options.draft_threshold
        self._backend, self._request, self._streams = backend, request, streams
        self._chain = chain_for(request, backend.vocabulary)
        self._prober = Prober(backend, request, self._chain, load)
        self._opening: list[Delta] = []
        """What the client's own request has generated."""
        self._written: list[Delta] = []

    async def run(self) -> Drafted:
        chain, main = self._chain, await self._open(self._request)
        while not (chain.is_over or (chain.start is not None and self._opening)):
            await self._read_on(main)
        guess = await self._guess(main) if self._options.kind == "short" else None
        judge = DraftJudge(self._options, guess)
        report = LoopReport(
            prefill_tokens=self._prober.report.prefill_tokens,
            discarded_tokens=self._prober.report.probe_tokens,
            kind=self._prober.report.kind,
        )
        is_promising = not chain.is_over and judge.confidence > self._threshold
        if is_promising and self._room() > 0 and self._patience_s() > 0:
            return await self._draft(main, judge, report, guess.prefill if guess else 0)
        if guess and report.kind != "open":
            report = replace(report, draft=replace(judge.verdict(None), prefill=guess.prefill))
        return Drafted(self._request, report, self._opening, main)

    async def _guess(self, main: Reader) -> Probe | None:
        """Ask for the bare answer. The model thinks on meanwhile, so a bad guess costs little."""
        chain = self._chain
        if chain.is_over or chain.start is None or not self._prober.fits(chain.start):
            return None
        asking = asyncio.create_task(self._prober.ask(chain.start, self._opening[-1].engine))
        try:
            ends_at = time.monotonic() + self._patience_s()
            while not (asking.done() or chain.is_over) and time.monotonic() < ends_at:
                await self._read_on(main)
            return asking.result() if asking.done() and not chain.is_over else None
        finally:
            await cancel(asking)

    async def _draft(
        self, main: Reader, judge: DraftJudge, report: LoopReport, guess_prefill: int
    ) -> Drafted:
        opened, closing = self._chain.token_ids[: self._chain.start], self._closing()
        answer = continuation(self._request, opened + closing, self._opening[-1].engine)
        answer = to_be_judged(answer.continued(f"{self._request.id}-draft", []), LONGEST_DRAFT)
        writing = await self._open(replace(answer, lane=Lane.TAKEOVER))
        draft = judge.verdict(await self._write(writing, main, judge))
        draft = replace(
            draft,
            prefill=guess_prefill + sum(prefill_of(each.output) for each in self._written),
            dropped=len(self._chain.token_ids) - len(opened) + main.unread_tokens,
            lead=len(opened) + len(closing),
        )
        report = replace(
            report,
            prefill_tokens=report.prefill_tokens + draft.prefill - guess_prefill,
            discarded_tokens=report.discarded_tokens + draft.dropped,
            draft=draft,
        )
        if is_kept(draft, self._threshold) and not self._options.audit:
            return self._keep(draft, report, closing)
        return await self._think_instead(answer, writing, main, draft, report)

    async def _write(self, writing: Reader, main: Reader, judge: DraftJudge) -> str | None:
        """The draft's text. None if it turns unsure, fails or is late."""
        vocabulary, token_ids = self._backend.vocabulary, []
        try:
            async with asyncio.timeout(self._patience_s()):
                async for delta in writing:
                    if not self._written:
                        await main.close()  # Only now, so that the draft gets its slot.
                    self._written.append(delta)
                    raise_if_aborted(output := delta.output)
                    for row, token_id in enumerate(output.new_token_ids):
                        token_ids.append(token_id)
                        logprob = float(output.new_logprobs.logprobs[row, 0])
                        judge.add(vocabulary.piece(token_id), logprob)
                        if judge.confidence <= self._threshold or vocabulary.is_marker(token_id):
                            return None
        except TimeoutError:
            return None
        except GenerationFailed as failure:
            if failure.kind == "fatal":  # The same prompt must not get at another engine.
                raise
            logger.debug("The draft of %s failed: %r", self._request.id, failure)
            return None
        has_ended = bool(token_ids) and str(self._written[-1].output.finish_reason) == "stop"
        text, closing = vocabulary.decode(token_ids[:-1]), vocabulary.decode(self._closing())
        is_cut = any(stop in closing + text for stop in self._request.core.sampling_params.stop)
        return text if has_ended and not (is_cut or vocabulary.has_marker(text)) else None

    def _keep(self, draft: Draft, report: LoopReport, closing: list[int]) -> Drafted:
        opened = first_tokens(self._opening, start := self._chain.start or 0)
        first, *rest = (as_asked(self._request, each) for each in self._written)
        reply = [*opened, *join(closing, first, None if opened else self._opening[0]), *rest]
        reply[0].report = report = replace(
            report,
            exit="early",
            reason="draft",
            confidence=draft.confidences[-1],
            closed_at=start,
            threshold=self._threshold,
        )
        return Drafted(self._request, report, reply)

    async def _think_instead(
        self,
        answer: GenerationRequest,
        writing: Reader,
        main: Reader,
        draft: Draft,
        report: LoopReport,
    ) -> Drafted:
        """Go on from the opening marker, so that the choice to think is not drawn a second time.

        Two kinds of request start again instead. A seed gives the same reply only from the start.
        And a grammar that covers the thinking, as Mistral's does, must see it open.
        """
        request, start = self._request, self._chain.start or 0
        params = request.core.sampling_params
        grammar = params.structured_outputs
        starts_again = params.seed is not None or (grammar and can_restart_after_thinking(grammar))
        kept = 0 if starts_again else start
        thinking = request.continued(f"{request.id}-thinking", self._chain.token_ids[:kept])
        engine = (self._written or self._opening)[-1].engine
        rest = await self._open(
            replace(thinking, lane=Lane.TAKEOVER, engine=engine, parent=answer.id)
        )
        first = await anext(rest)
        await main.close()
        await writing.close()
        opened, prefill = first_tokens(self._opening, kept), prefill_of(first.output)
        written = sum(len(each.output.new_token_ids) for each in self._written)
        overrun = writing.unread_tokens + start - kept
        report = replace(
            report,
            prefill_tokens=report.prefill_tokens + prefill,
            discarded_tokens=report.discarded_tokens + written + overrun,
            draft=replace(draft, restart=prefill, overrun=overrun),
        )
        held = [*opened, *join([], first, None if opened else self._opening[0])]
        return Drafted(request.continued(thinking.id, []), report, held, rest)

    async def _open(self, request: GenerationRequest) -> Reader:
        return await self._streams.enter_async_context(Reader(self._backend.source, request))

    async def _read_on(self, main: Reader) -> None:
        self._opening.append(delta := await anext(main))
        self._chain.extend(delta.output.new_token_ids)
        self._chain.is_over |= delta.output.finished

    def _closing(self) -> list[int]:
        vocabulary, chain = self._backend.vocabulary, self._chain
        assert vocabulary.markers is not None
        before = chain.token_ids[: chain.start] or self._request.core.prompt_token_ids
        text = closing_text(vocabulary.markers.end, vocabulary.piece(before[-1]))
        return vocabulary.encode_closing(text)

    def _room(self) -> int:
        """The most tokens that the request's own limit leaves for a draft."""
        lead = (self._chain.start or 0) + len(self._closing())
        return self._backend.token_limit(self._request) - lead

    def _patience_s(self) -> float:
        """Under a deadline, half of the time stays for the thinking."""
        timeout_s = self._options.probe_timeout_s or self._backend.probe_timeout_s
        deadline = self._request.deadline
        return timeout_s if deadline is None else min(timeout_s, (deadline - time.time()) / 2)
