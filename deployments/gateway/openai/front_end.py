"""vLLM's `AsyncLLM`, with its core somewhere else.

Input checks, detokenising, stop strings, `n>1` and logprobs all stay vLLM's own.
"""

from http import HTTPStatus
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import vllm
from vllm.config import VllmConfig
from vllm.exceptions import GracefulHTTPError
from vllm.v1.engine import async_llm

from cluster.routing.pool import NO_ENGINE, EnginePool
from cluster.services import EngineService
from deployments.gateway.openai.pacing import ChunkBudget, PacedCollector, may_merge
from deployments.gateway.openai.remote_core import RemoteCore
from deployments.gateway.openai.usage import UsageReporter
from thinkserve.release import versions

_LORA_TIMEOUT_S = 600


class FrontEnd(async_llm.AsyncLLM):
    def __init__(
        self,
        config: VllmConfig,
        core: RemoteCore,
        pool: EnginePool,
        usage: UsageReporter,
        chunks: ChunkBudget,
        log_requests: bool,
    ) -> None:
        self._pool = pool
        self._chunks = chunks
        # This patch is never undone, because `AsyncLLM` makes a collector for each request.
        async_llm.RequestOutputCollector = PacedCollector
        with _patch_collaborators(core, usage):
            super().__init__(config, executor_class=None, log_stats=True, log_requests=log_requests)

    def check_admission(self, n: int = 1, request_id: str | None = None) -> None:
        if not self._pool.can_generate:
            raise GracefulHTTPError(NO_ENGINE, HTTPStatus.SERVICE_UNAVAILABLE)
        super().check_admission(n, request_id)

    async def add_request(
        self, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> PacedCollector:
        collector = await super().add_request(request_id, prompt, params, *args, **kwargs)
        if may_merge(params):
            collector.budget = self._chunks
        return collector

    async def add_lora(self, lora_request: Any) -> bool:
        """Load it now to find a bad adapter at start-up. Later engines load it on first use."""
        replies = await self._pool.call_all(
            EngineService.add_lora, lora_request, timeout_s=_LORA_TIMEOUT_S
        )
        for reply in replies.values():
            if isinstance(reply, Exception) and not isinstance(reply, ConnectionError):
                raise reply
        return True


def _patch_collaborators(core: RemoteCore, usage: UsageReporter) -> Any:
    """`AsyncLLM` builds its core client and its stat loggers itself, and has no hook for either."""
    if problem := versions.mismatch("vllm", vllm.__version__):
        raise RuntimeError(problem)
    return patch.multiple(
        async_llm,
        EngineCoreClient=SimpleNamespace(make_async_mp_client=lambda **_: core),
        StatLoggerManager=lambda **_: usage,
    )
