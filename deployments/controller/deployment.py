"""The Controller deployment. It is off the request path: generation goes on while it is down."""

import asyncio
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import ray
from pydantic import SecretStr
from ray import serve

from cluster.config import ADAPTIVE_COMPUTE, ENGINE, GATEWAY, deployment_name
from cluster.services import ControllerService
from cluster.transport import discovery
from cluster.transport.fleet import Fleet
from deployments.controller.abandoned_gangs import free_abandoned_gangs
from deployments.controller.adapters.keeper import AdapterKeeper
from deployments.controller.adapters.model import ModelAdapters
from deployments.controller.adapters.service import AdapterSetup, AdapterStore
from deployments.controller.fanout import FanoutContext
from deployments.controller.records import STORE_TIMEOUT_S, Records
from deployments.controller.resources import LiveResources, StartingValues, resources_of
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
class ControlledModel:
    """What the builder tells the Controller of one model."""

    start: StartingValues
    ack_timeout_s: float
    engines: dict[str, EngineLayout]
    """By the kind of their deployment."""
    adapters: AdapterSetup
    may_sleep: bool = False
    hf_token: SecretStr | None = None
    """For the Gateways of a sleeping model, as the config that is stored for them has none."""


class Controller(LiveResources):
    async def __init__(self, models: dict[str, ControlledModel]) -> None:  # type: ignore[misc]
        stop_preempting()
        with starting():
            fleets = {name: _fleets_of(name, model) for name, model in models.items()}
            gateways = fleets[""][GATEWAY] if "" in models else discovery.follow(GATEWAY)
        application = serve.get_replica_context().app_name
        store = KvStore(f"live/{quote(application, safe='')}/", STORE_TIMEOUT_S)
        records = await Records.take_over(store, await first_deployed_at())
        resources, adapters = [], {}
        for name, model in models.items():
            hashes = {kind: each.config_hash for kind, each in model.engines.items()}
            hashes[GATEWAY] = hashes[ENGINE]
            context = FanoutContext(
                records, hashes, model.ack_timeout_s, name, model.may_sleep, model.hf_token
            )
            resources += resources_of(model.start, fleets[name], context)
            ranks = {kind: fleets[name][kind] for kind in model.engines}
            adapters[name] = ModelAdapters(model.adapters, ranks, gateways, context)
        super().__init__(resources, gateways, records, AdapterKeeper(adapters))
        await self.start()

        self._running = asyncio.create_task(self.run())
        layouts = [each for model in models.values() for each in model.engines.values()]
        self._waiting = asyncio.create_task(_warn_while_short_of_gpus(layouts))
        self._freeing = [
            asyncio.create_task(
                free_abandoned_gangs(application, deployment_name(kind, name), fleets[name][kind])
            )
            for name, model in models.items()
            for kind, engines in model.engines.items()
            if engines.gang_size > 1
        ]

    async def check_health(self) -> None:
        if self._running.done():
            self._running.result()


if TYPE_CHECKING:  # Has mypy check that the Controller offers all of its service.
    _service: type[ControllerService] = Controller
    _tenant_store: type[TenantStore] = Controller
    _adapter_store: type[AdapterStore] = Controller


def _fleets_of(name: str, model: ControlledModel) -> dict[str, Fleet[Any]]:
    kinds = *model.engines, ADAPTIVE_COMPUTE
    fleets = {kind: discovery.follow(deployment_name(kind, name)) for kind in kinds}
    return fleets | {GATEWAY: discovery.follow(GATEWAY, model=name)}


async def _warn_while_short_of_gpus(layouts: list[EngineLayout]) -> None:
    needed = sum(each.gpus for each in layouts)
    to_a_node = max(each.gpus_per_replica for each in layouts)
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
