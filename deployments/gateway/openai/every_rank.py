"""The calls of vLLM's core client that concern the engines themselves, and so go to all ranks."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineHealthState

from cluster.messages import ProfilerCall
from cluster.routing.pool import NO_ENGINE
from cluster.services import EngineService
from cluster.stream import GenerationFailed, TokenSource
from cluster.transport.rpc import Args, Peer, PeerLost, Reply
from deployments.controller.adapters.service import adapter_id
from deployments.gateway.all_ranks import AllRanks
from deployments.gateway.config import GatewaySettings
from deployments.gateway.openai.remote_core import RemoteCore

_TIMEOUT_S = 600
"""Enough to download an adapter, or to write a profile."""


class EveryRank(RemoteCore):
    def __init__(
        self, source: TokenSource, model: str, ranks: AllRanks, limits: GatewaySettings
    ) -> None:
        super().__init__(source, model, limits)
        self._ranks = ranks

    async def add_lora_async(self, lora_request: LoRARequest) -> bool:
        """vLLM keeps `lora_request` for the requests that name it, so they get this id too."""
        lora_request.lora_int_id = adapter_id(lora_request.lora_name, lora_request.lora_path)
        await self._call(EngineService.add_lora, lora_request)
        return True

    async def profile_async(self, *options: Any, **named_options: Any) -> None:
        await self._call(EngineService.profile, ProfilerCall(*options, **named_options))

    async def reset_prefix_cache_async(self, of_running: bool, of_connector: bool) -> bool:
        return all(await self._call(EngineService.reset_prefix_cache, of_running, of_connector))

    async def reset_encoder_cache_async(self) -> None:
        await self._call(EngineService.reset_encoder_cache)

    async def reset_mm_cache_async(self) -> None:
        """The engines run without that cache."""

    async def get_external_elastic_ep_status(self) -> None:
        """A group never changes its size."""

    def get_engine_ranks(self) -> tuple[int, ...]:
        return self.engine_ranks_managed

    async def check_health_generate_async(self, _rank: int) -> EngineHealthState:
        """Healthy as soon as one group is, since that group can take every request."""
        groups = self._ranks.decode.serving_groups()
        checks = [asyncio.create_task(_check(links)) for links in groups]
        try:
            for check in asyncio.as_completed(checks):
                if await check:
                    return EngineHealthState.OK
        finally:
            for task in checks:
                task.cancel()
        raise RuntimeError("No group passed the forward probe." if checks else NO_ENGINE)

    async def _call(
        self, method: Callable[[EngineService, *Args], Awaitable[Reply]], *args: *Args
    ) -> list[Reply]:
        """A rank that is gone is left out, as the one that replaces it starts afresh."""
        results = []
        for reply in (await self._ranks.call(method, *args, timeout_s=_TIMEOUT_S)).values():
            if not isinstance(reply, BaseException):
                results.append(reply)
            elif not isinstance(reply, PeerLost):
                raise reply
        return results


async def _check(links: list[Peer[EngineService]]) -> bool:
    with suppress(PeerLost, GenerationFailed):
        await asyncio.gather(*(link.call(EngineService.probe_forward) for link in links))
        return True
    return False
