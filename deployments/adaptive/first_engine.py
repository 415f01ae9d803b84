"""Build the loop from the config of the model's first engine, which may start much later."""

import asyncio
import logging
from dataclasses import replace

from cluster.routing.pool import EnginePool
from cluster.stream import Deliver, GenerationRequest, TokenSource
from deployments.adaptive.answer_writer import AnswerWriter
from deployments.adaptive.config import AdaptiveSettings
from deployments.adaptive.loop import AdaptiveLoop
from deployments.adaptive.splice import remainder
from deployments.adaptive.under_load import Shedding
from deployments.hub.waiting import wait_for_tokenizer

logger = logging.getLogger("ray.serve")


class LoopOnceStarted:
    """A request that comes before the loop is built waits for it."""

    def __init__(
        self, pool: EnginePool, settings: AdaptiveSettings, shedding: Shedding, writer: AnswerWriter
    ) -> None:
        self._pool, self._parts = pool, (settings, shedding, writer)
        self._loop: TokenSource | None = None
        self._is_settled = asyncio.Event()

    async def build(self) -> None:
        config = await self._pool.vllm_config()
        await wait_for_tokenizer(config.model_config)
        self._loop = AdaptiveLoop.from_vllm_config(self._pool, config, *self._parts)
        self._is_settled.set()

    async def build_or_do_without(self) -> None:
        """For a replica that has started already, and so cannot fail its deploy."""
        try:
            await self.build()
        except Exception:
            logger.exception("Early exit cannot run, so this model thinks in full.")
            self._is_settled.set()

    async def generate(self, request: GenerationRequest, deliver: Deliver) -> None:
        await self._is_settled.wait()
        if self._loop is None:
            return await self._pool.generate(replace(remainder(request), adaptive=None), deliver)
        return await self._loop.generate(request, deliver)
