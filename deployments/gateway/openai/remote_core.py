"""Stands in for vLLM's engine core client, and gets its tokens from other actors."""

import asyncio
import logging
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason

from cluster.stream import Delta, GenerationFailed, GenerationRequest, TokenSource
from deployments.gateway.openai.failures import engine_failure, request_error
from deployments.gateway.openai.request_context import CONTEXT_KEY, Choice, RequestContext
from deployments.gateway.openai.steps import StepQueue

logger = logging.getLogger("ray.serve")

_WEIGHTS = "default"
"""vLLM's name for the weights that a core started with. No route of ours replaces them."""


class RemoteCore:
    """The part of `EngineCoreClient` that `AsyncLLM` needs in order to generate."""

    engine_ranks_managed = (0,)
    # When an engine dies, only its own requests fail or move. The Gateway lives on.
    resources = SimpleNamespace(engine_dead=False)

    def __init__(self, source: TokenSource) -> None:
        self._source = source
        self._streams: dict[str, asyncio.Task[None]] = {}
        self._steps = StepQueue()

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)

    async def add_request_async(self, core: EngineCoreRequest) -> None:
        request, choice = _unpack_context(core)
        self._streams[request.id] = asyncio.create_task(self._relay(request, choice))
        self._streams[request.id].add_done_callback(lambda _: self._streams.pop(request.id, None))

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            if stream := self._streams.get(request_id):
                stream.cancel()

    async def get_output_async(self) -> EngineCoreOutputs:
        """The deltas of one step of one engine, whose id stands in for vLLM's engine index."""
        _, engine, timestamp, outputs = await self._steps.get()
        return EngineCoreOutputs(engine, outputs, timestamp=timestamp, weight_version=_WEIGHTS)

    def shutdown(self, timeout: float | None = None) -> None:
        """Serve stops the engines."""

    async def _relay(self, request: GenerationRequest, choice: Choice) -> None:
        request_id, place = request.id, 0

        def deliver(delta: Delta) -> None:
            nonlocal place
            delta.output.request_id = request_id
            place = self._steps.put(delta, place)

        try:
            deltas = self._source.generate(replace(request, shortcut=deliver))
            async with aclosing(deltas):
                async for delta in deltas:
                    if delta.output.error is not None:
                        raise engine_failure(delta.output.error)
                    choice.engine = delta.engine
                    choice.report = delta.report or choice.report
                    deliver(delta)
        except GenerationFailed as failure:
            deliver(_failed(request_id, failure))
        except Exception:
            logger.exception("A stream failed.")
            deliver(_failed(request_id, GenerationFailed("Internal error.", "internal")))


def _unpack_context(core: EngineCoreRequest) -> tuple[GenerationRequest, Choice]:
    choice = Choice()
    extra_args: dict[str, Any] = core.sampling_params.extra_args or {}
    if not isinstance(context := extra_args.get(CONTEXT_KEY), RequestContext):
        return GenerationRequest(core), choice
    context.choices.append(choice)
    core = copy(core)
    core.sampling_params = copy(core.sampling_params)
    core.sampling_params.extra_args = {k: v for k, v in extra_args.items() if k != CONTEXT_KEY}
    return GenerationRequest(core, deadline=context.deadline, adaptive=context.options), choice


def _failed(request_id: str, failure: GenerationFailed) -> Delta:
    error = request_error(failure)
    output = EngineCoreOutput(request_id, [], finish_reason=FinishReason.ERROR, error=error)
    return Delta(output, engine="", timestamp=0)
