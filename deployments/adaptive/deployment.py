"""The AdaptiveCompute deployment. It runs the reasoning loop between the Gateways and Engines."""

import asyncio
from dataclasses import dataclass
from typing import Any

from cluster.autoscaling import report
from cluster.config import ENGINE, RoutingSpec, deployment_name
from cluster.routing.pool import EnginePool
from cluster.stream import Deliver, GenerationRequest, TokenSource
from cluster.transport import discovery
from cluster.transport.fleet import Member
from cluster.transport.rpc import Endpoint
from deployments.adaptive.answer_writer import AnswerWriter
from deployments.adaptive.config import AdaptiveSettings
from deployments.adaptive.first_engine import LoopOnceStarted
from deployments.adaptive.under_load import Shedding
from deployments.patches.serve_autoscaling import report_load_once_autoscaled
from deployments.replica import starting, stop_preempting

_DRAIN_POLL_S = 0.1


@dataclass(frozen=True)
class AdaptiveSpec:
    """What the builder tells each replica. The live settings arrive with each request."""

    streams_per_replica: int
    starts_with_early_exit: bool
    """If so, whatever keeps early exit from working is logged as a warning."""
    model: str = ""
    may_sleep: bool = False


class AdaptiveCompute:
    _streams = 0

    async def __init__(  # type: ignore[misc]
        self, spec: AdaptiveSpec, routing: RoutingSpec, *, reached_over_links: object
    ) -> None:
        self._config_hash, self._writer = routing.config_hash, AnswerWriter()
        self._capacity = spec.streams_per_replica
        report_load_once_autoscaled()
        with starting():
            engines = discovery.follow(deployment_name(ENGINE, spec.model))
            pool = EnginePool(
                engines, routing.config_hash, routing.failover_wait_s, routing.by_cache
            )
            settings = AdaptiveSettings(enabled=spec.starts_with_early_exit)
            self._loop = LoopOnceStarted(pool, settings, shedding := Shedding(), self._writer)
            if spec.may_sleep:
                self._building = asyncio.create_task(self._loop.build_or_do_without())
            else:
                await self._loop.build()
        stop_preempting()
        self._endpoint = Endpoint[TokenSource](self)
        self._endpoint.also_serve(shedding)
        await self._endpoint.start(discovery.node_ip())

    async def generate(self, request: GenerationRequest, deliver: Deliver) -> None:
        self._streams += 1
        try:
            await self._loop.generate(request, deliver)
        finally:
            self._streams -= 1

    async def record_replica_metadata(self) -> dict[str, Any]:
        member = Member(
            discovery.replica_id(), self._endpoint.address, config_hash=self._config_hash
        )
        return discovery.metadata_of(member)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return report((self._streams - self._writer.running) / self._capacity)

    async def __del__(self) -> None:
        """Wait for open streams. Serve does not drain them, as they use our own connections."""
        self._writer.stop()
        while self._streams:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_S)
