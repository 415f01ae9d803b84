"""The Controller deployment. It is off the request path: generation goes on while it is down."""

import asyncio
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import quote

import ray
from ray import serve

from cluster.config import ADAPTIVE_COMPUTE, ENGINE, GATEWAY
from cluster.services import ControllerService
from cluster.transport import discovery
from deployments.controller.abandoned_gangs import free_abandoned_gangs
from deployments.controller.fanout import FanoutContext
from deployments.controller.records import STORE_TIMEOUT_S, Records
from deployments.controller.resources import LiveResources, StartingValues
from deployments.controller.tenants.service import TenantStore
from deployments.patches.kv_store import KvStore
from deployments.patches.serve_versions import first_deployed_at
from deployments.replica import starting, stop_preempting

logger = logging.getLogger("ray.serve")

_CAPACITY_PERIOD_S = 30


@dataclass(frozen=True)
class EngineLayout:
    """The engines of one deployment, at their fewest."""

    config_hash: str
    gpus: int
    gpus_per_replica: int
    gang_size: int


@dataclass(frozen=True)
class ControllerSpec:
    """What the builder tells the Controller."""

    start: StartingValues
    ack_timeout_s: float
    engines: dict[str, EngineLayout]
    """By the name of their deployment."""


class Controller(LiveResources):
    async def __init__(self, spec: ControllerSpec) -> None:  # type: ignore[misc]
        stop_preempting()
        with starting():
            names = *spec.engines, ADAPTIVE_COMPUTE, GATEWAY
            fleets = {name: discovery.follow(name) for name in names}
        application = serve.get_replica_context().app_name
        store = KvStore(f"live/{quote(application, safe='')}/", STORE_TIMEOUT_S)
        records = await Records.take_over(store, await first_deployed_at())
        hashes = {name: each.config_hash for name, each in spec.engines.items()}
        hashes[GATEWAY] = hashes[ENGINE]
        context = FanoutContext(records, hashes, spec.ack_timeout_s)
        super().__init__(spec.start, fleets, context)
        await self.start()

        self._running = asyncio.create_task(self.run())
        self._waiting = asyncio.create_task(_warn_while_short_of_gpus(spec))
        self._freeing = [
            asyncio.create_task(free_abandoned_gangs(application, name, fleets[name]))
            for name, engines in spec.engines.items()
            if engines.gang_size > 1
        ]

    async def check_health(self) -> None:
        if self._running.done():
            self._running.result()


if TYPE_CHECKING:  # Has mypy check that the Controller offers all of its service.
    _service: type[ControllerService] = Controller
    _tenant_store: type[TenantStore] = Controller


async def _warn_while_short_of_gpus(spec: ControllerSpec) -> None:
    needed = sum(each.gpus for each in spec.engines.values())
    to_a_node = max(each.gpus_per_replica for each in spec.engines.values())
    while needed:
        gpus = [node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]]
        most = max(gpus, default=0)
        if sum(gpus) >= needed and most >= to_a_node:
            return
        advice = f" Its largest node has {most:g}. Set engine.nnodes for a rank to span nodes."
        logger.warning(
            "Waiting for capacity: the engines need %d GPUs, %d to a node at least, "
            "and the cluster has %d.%s",
            *(needed, to_a_node, sum(gpus), advice if 0 < most < to_a_node else ""),
        )
        await asyncio.sleep(_CAPACITY_PERIOD_S)
