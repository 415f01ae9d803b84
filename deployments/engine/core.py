"""One vLLM engine core, offered as token streams."""

import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.engine.exceptions import EngineDeadError

from cluster.stream import Deliver, Delta, GenerationRequest, Receiver
from deployments.engine.core_media import CoreMedia
from deployments.engine.rank_adapters import RankAdapters
from deployments.patches.group_state import follow_group_state
from scheduler_plugin.hints import Lane, with_hints


class Core:
    def __init__(
        self, client: AsyncMPClient, engine_id: str, adapters: RankAdapters | None = None
    ) -> None:
        self.client = client
        self.adapters = adapters or RankAdapters(client)
        self._engine_id = engine_id
        self._running: dict[str, Receiver[Delta]] = {}
        """The requests that vLLM has yet to finish."""
        self._media = CoreMedia(client)
        follow_group_state(client)

    @property
    def is_idle(self) -> bool:
        """Whether no rank of the group has work: a busy one needs this one's experts."""
        return not self._running and not self.client.dp_engines_running()

    async def generate(self, request: GenerationRequest, deliver: Deliver) -> None:
        if self._has_no_room_for(request):
            full = EngineCoreOutput(request.id, [], finish_reason=FinishReason.LENGTH)
            return deliver(Delta(full, self._engine_id, time.time()))
        core = _for_the_scheduler(request)
        with self._media.sharing(core, deliver) as receive:
            if core.lora_request is None:
                return await self._stream(core, receive)
            async with self.adapters.using(core.lora_request) as core.lora_request:
                return await self._stream(core, receive)

    async def _stream(self, core: EngineCoreRequest, deliver: Deliver) -> None:
        self._running[core.request_id] = receiver = Receiver(deliver)
        try:
            # `run` reports a dead core, once for all requests.
            with suppress(EngineDeadError):
                await self.client.add_request_async(core)
            await receiver.ended
        finally:
            if self._running.pop(core.request_id, None):
                await self.abort(core.request_id)

    async def abort(self, request_id: str) -> None:
        await self.client.abort_requests_async([request_id])

    def _has_no_room_for(self, request: GenerationRequest) -> bool:
        """With `max_model_len=-1` each rank fits its own context, and a Gateway knows only one."""
        context = self.client.vllm_config.model_config.max_model_len
        return len(request.core.prompt_token_ids or ()) >= context

    async def run(self, record: Callable[[Any], None]) -> None:
        """Hand each step's outputs to their streams, and its statistics to `record`.

        Raises `EngineDeadError` when the core dies.
        """
        # A stream may move between nodes, whose monotonic clocks have nothing in common.
        to_epoch = time.time() - time.monotonic()
        while True:
            step = await self.client.get_output_async()
            ended_at = step.timestamp + to_epoch
            for output in step.outputs:
                if receiver := self._running.get(output.request_id):
                    for event in output.events or ():
                        event.timestamp += to_epoch
                    receiver.put(Delta(output, self._engine_id, ended_at))
                    if output.finish_reason is not None:
                        self._running.pop(output.request_id).end()
            if step.scheduler_stats is not None:
                record(step.scheduler_stats)


def _for_the_scheduler(request: GenerationRequest) -> EngineCoreRequest:
    core = copy(request.core)
    core.sampling_params = params = copy(core.sampling_params)
    # Trials run one after another, so each must not wait behind the whole backlog.
    lane = Lane.CONTINUATION if request.on_trial else request.lane
    params.extra_args = with_hints(
        params.extra_args,
        lane=lane,
        deadline=request.deadline,
        parent=request.parent,
        max_prefill=request.max_prefill,
        account=request.account,
        weight=request.weight,
    )
    return core
