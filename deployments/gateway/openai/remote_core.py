"""Stands in for vLLM's engine core client, and gets its tokens from other actors."""

import asyncio
import logging
from functools import partial
from types import SimpleNamespace

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason

from cluster.stream import Deliver, Delta, GenerationFailed, GenerationRequest, TokenSource
from deployments.gateway.config import GatewaySettings
from deployments.gateway.openai.failures import engine_failure, request_error
from deployments.gateway.openai.logprob_limits import HeldLogprobs
from deployments.gateway.openai.request_context import Choice, current_context
from deployments.gateway.openai.step_queue import StepQueue

logger = logging.getLogger("ray.serve")

_USUAL_LIMITS = GatewaySettings()


class RemoteCore:
    """The part of `EngineCoreClient` that `AsyncLLM` needs in order to generate."""

    engine_ranks_managed = (0,)
    # When an engine dies, only its own requests fail or move. The Gateway lives on.
    resources = SimpleNamespace(engine_dead=False)

    def __init__(
        self, source: TokenSource, model: str, limits: GatewaySettings = _USUAL_LIMITS
    ) -> None:
        self._source, self._model = source, model
        self._streams: dict[str, asyncio.Task[None]] = {}
        self._steps = StepQueue()
        self._logprobs = HeldLogprobs(limits.max_reply_logprobs)

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)

    async def add_request_async(self, core: EngineCoreRequest) -> None:
        context = current_context()
        options = context.options_for_an_adapter() if core.lora_request else context.options
        choice = Choice(options=options, vote=context.vote, no_vote=context.no_vote)
        if context.has_reports:
            context.choices.append(choice)
        request = GenerationRequest(
            core,
            deadline=context.deadline,
            adaptive=options,
            model=self._model,
            tenant=context.tenant.name,
            weight=context.tenant.settings.weight,
            is_background=context.is_background,
            choice_group=context.choice_group,
        )
        self._streams[request.id] = asyncio.create_task(self._relay(request, choice))
        self._streams[request.id].add_done_callback(lambda _: self._streams.pop(request.id, None))

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            if stream := self._streams.get(request_id):
                stream.cancel()

    async def get_output_async(self) -> EngineCoreOutputs:
        """The deltas of one step of one engine, whose id stands in for vLLM's engine index."""
        return await self._steps.get()

    def shutdown(self, timeout: float | None = None) -> None:
        """Serve stops the engines."""

    async def _relay(self, request: GenerationRequest, choice: Choice) -> None:
        request_id = request.id
        add: Deliver = self._steps.add
        add_within_limits = add
        if current_context().has_logprobs:
            add = partial(self._steps.add_costly, (request.tenant, request.choice_group))
            if choice.vote:  # Every sample's logprobs are held, and the winner's are among them.
                choice.vote.on_hold, add_within_limits = self._logprobs.counting(_ignore), add
            else:
                add_within_limits = self._logprobs.counting(add)

        def receive(delta: Delta) -> None:
            if delta.output.error is not None:
                raise engine_failure(delta.output.error)
            delta.output.request_id = request_id  # A continuation has an id of its own.
            choice.engine = delta.engine
            choice.report = delta.report or choice.report
            add_within_limits(delta)

        try:
            await (choice.vote or self._source).generate(request, receive)
        except GenerationFailed as failure:
            add(_failed(request_id, failure))
        except Exception:
            logger.exception("A stream failed.")
            internal = GenerationFailed("Internal error.", "internal")
            add(_failed(request_id, internal))


def _ignore(delta: Delta) -> None:
    pass


def _failed(request_id: str, failure: GenerationFailed) -> Delta:
    error = request_error(failure)
    output = EngineCoreOutput(request_id, [], finish_reason=FinishReason.ERROR, error=error)
    return Delta(output, engine="", timestamp=0)
