"""The live resources of each model, as the Controller offers them. Nothing here needs Ray."""

import asyncio
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from cluster.config import (
    ADAPTIVE_COMPUTE,
    ENGINE,
    GATEWAY,
    NO_PREFILL_GROUPS,
    PREFILL_ENGINE,
    deployment_name,
)
from cluster.messages import AdminReply, KeptConfig, ResourceAddress
from cluster.stream import GenerationFailed
from cluster.transport.fleet import Fleet, Member
from deployments.adaptive.config import AdaptiveSettings
from deployments.controller import fanout
from deployments.controller.adapters.keeper import AdapterKeeper
from deployments.controller.adapters.service import ADAPTERS, Adapter, KnownModules, Refusal
from deployments.controller.autopilot.config import AutopilotSettings
from deployments.controller.autopilot.fanout import AutopilotFanout, DesiredAutopilot
from deployments.controller.early_exit.fanout import DesiredEarlyExit, EarlyExitFanout
from deployments.controller.fanout import FanoutContext, ResourceFanout
from deployments.controller.records import Records, Replaced
from deployments.controller.scheduler import (
    DesiredScheduler,
    PrefillSchedulerFanout,
    SchedulerFanout,
)
from deployments.controller.tenants.keeper import TenantKeeper
from deployments.controller.tenants.service import GoodFile, Overview
from scheduler_plugin.config import SchedulerReconfigure

RESOURCES = (SchedulerFanout, EarlyExitFanout, AutopilotFanout)
"""A Gateway has routes for each of these."""


@dataclass(frozen=True)
class StartingValues:
    scheduler: SchedulerReconfigure
    adaptive_compute: AdaptiveSettings
    autopilot: AutopilotSettings
    prefill_scheduler: SchedulerReconfigure | None = None
    """None if there are no prefill groups."""


def resources_of(
    start: StartingValues, fleets: Mapping[str, Fleet[Any]], context: FanoutContext
) -> list[ResourceFanout[Any, Any, Any]]:
    """One model's. `fleets` follow its deployments, by their kind."""
    scheduler = SchedulerFanout(DesiredScheduler(start.scheduler), fleets[ENGINE], context)
    early_exit = EarlyExitFanout(DesiredEarlyExit(start.adaptive_compute), fleets[GATEWAY], context)
    autopilot = AutopilotFanout(
        DesiredAutopilot(start.autopilot),
        fleets[ENGINE],
        context,
        scheduler,
        fleets[ADAPTIVE_COMPUTE],
        early_exit.allowance,
        None if start.prefill_scheduler is None else fleets[PREFILL_ENGINE],
    )
    resources: list[ResourceFanout[Any, Any, Any]] = [scheduler, early_exit, autopilot]
    if start.prefill_scheduler is not None:
        desired = DesiredScheduler(start.prefill_scheduler)
        resources.append(PrefillSchedulerFanout(desired, fleets[PREFILL_ENGINE], context))
    return resources


class LiveResources:
    """Implements `ControllerService`, `TenantStore` and `AdapterStore`."""

    def __init__(
        self,
        resources: Iterable[ResourceFanout[Any, Any, Any]],
        gateways: Fleet[Any],
        records: Records,
        adapters: AdapterKeeper | None = None,
    ) -> None:
        self.by_address = {each.address: each for each in resources}
        self.adapters = adapters or AdapterKeeper({})
        self._records = records
        self._tenants = TenantKeeper(gateways, records)

    async def start(self) -> None:
        await self._records.keep_only({address.model for address in self.by_address})
        await asyncio.gather(*(each.start() for each in self.by_address.values()))
        await self._tenants.start()
        await self.adapters.start()

    async def run(self) -> None:
        """Keep the replicas up to date. Fails when a newer Controller has taken over."""
        async with asyncio.TaskGroup() as tasks:
            for each in self.by_address.values():
                tasks.create_task(each.converge())
            tasks.create_task(self._tenants.run())
            tasks.create_task(self.adapters.run())
            tasks.create_task(self._fail_once_replaced())

    async def admit(self, deployment: str, member: Member) -> str | None:
        resources = [
            each
            for at, each in self.by_address.items()
            if (each.deployment, at.model) == (deployment, member.model)
        ]
        if not resources and deployment != ADAPTERS:
            # A redeploy has added it, and has yet to replace this Controller.
            return (
                f"This Controller has no settings for {deployment_name(deployment, member.model)}."
            )
        try:
            for each in resources:
                await each.admit(member)
            await self.adapters.admit(deployment, member)
        except (OSError, GenerationFailed) as error:
            return str(error) or "The Controller's call to this replica got no answer."
        return None

    async def kept_config(self, model: str, config_hash: str) -> KeptConfig | None:
        found = self.by_address.get(ResourceAddress(SchedulerFanout.name, model=model))
        return found.kept_config(config_hash) if isinstance(found, SchedulerFanout) else None

    async def read(self, resource: ResourceAddress) -> AdminReply:
        found = self.by_address.get(resource)
        return await found.read() if found else self._missing(resource)

    async def change(
        self, resource: ResourceAddress, change: BaseModel | None, if_version: Container[int] | None
    ) -> AdminReply:
        found = self.by_address.get(resource)
        return await found.change(change, if_version) if found else self._missing(resource)

    async def load_adapter(self, model: str, adapter: Adapter, in_place: bool) -> Refusal | None:
        return await self.adapters.load(model, adapter, in_place)

    async def unload_adapter(self, model: str, name: str) -> Refusal | None:
        return await self.adapters.unload(model, name)

    async def known_modules(self, model: str, config_hash: str) -> KnownModules:
        return self.adapters.known_modules(model, config_hash)

    async def tenants_overview(self) -> Overview:
        return await self._tenants.overview()

    async def last_good_file(self, read_after: float) -> GoodFile | None:
        return self._tenants.last_good_file(read_after)

    async def _fail_once_replaced(self) -> None:
        while True:
            await asyncio.sleep(fanout.CONVERGE_PERIOD_S)
            try:
                await self._records.check_not_replaced()
            except Replaced:
                raise
            except ConnectionError:
                continue  # While the store is down, no other Controller can start either.

    def _missing(self, resource: ResourceAddress) -> AdminReply:
        if all(address.model != resource.model for address in self.by_address):
            return AdminReply(503, {"message": "A redeploy is adding or removing this model."})
        message = NO_PREFILL_GROUPS
        if resource.name != SchedulerFanout.name:
            message = f"/admin/{resource.name} is the same for all roles, so leave role out."
        return AdminReply(404, {"message": message, "param": "role"})
