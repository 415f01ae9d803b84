"""Count each choice that goes through the loop, however its stream ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from cluster.messages import LoopOptions, LoopReport
from cluster.stream import Deliver, Delta, GenerationRequest, TokenSource
from deployments.gateway.early_exit.live_loop import LiveLoop


class Counted:
    """A cut counts even if the client hangs up before the reply is complete.

    An audit may go on after the reply, to write the answer that an exit would have got. Only this
    class asks for that, as it keeps the last delta from the client. vLLM aborts no request that
    has finished, so the stream stays open until then.
    """

    def __init__(self, source: TokenSource, loop: LiveLoop) -> None:
        self._source, self._loop = source, loop
        self._audited: set[int] = set()
        """The `id` of each running audit's options, which its request's choices share."""

    async def generate(self, request: GenerationRequest, deliver: Deliver) -> None:
        # The counts go to the base model's ledger, so an adapter's choices are left out.
        if (options := request.adaptive) is None or request.core.lora_request:
            return await self._source.generate(request, deliver)
        tokens, has_ended = 0, False
        report: LoopReport | None = None

        def count() -> None:
            if report is not None:
                max_tokens = request.core.sampling_params.max_tokens
                self._loop.count(options, report, tokens, max_tokens, request.tenant)

        def receive(delta: Delta) -> None:
            nonlocal tokens, report, has_ended
            if has_ended:
                if delta.report and delta.report.written:
                    self._loop.record_written(delta.report.written, request.tenant)
                return
            tokens += len(delta.output.new_token_ids)
            report = delta.report or report
            deliver(delta)
            if has_ended := delta.output.finish_reason is not None:
                count()

        try:
            with (
                self._loop.first_audits(request.tenant).following(options),
                self._as_sampled(request, options) as sampled,
            ):
                await self._source.generate(sampled, receive)
        finally:
            if not has_ended:
                count()

    @contextmanager
    def _as_sampled(
        self, request: GenerationRequest, options: LoopOptions
    ) -> Iterator[GenerationRequest]:
        """Only a request's first choice is audited, so no other writes an answer."""
        if options.audit is None or id(options) in self._audited:
            yield request
            return
        self._audited.add(id(options))
        try:
            yield replace(request, adaptive=self._loop.writing_its_answer(options, request.tenant))
        finally:
            self._audited.remove(id(options))
