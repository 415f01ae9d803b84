"""The Controller deployment. It is off the request path: generation goes on while it is down."""

import asyncio
import logging
from collections.abc import Container

import ray

from cluster.config import ENGINE, EngineSpec
from cluster.control.desired import Versioned
from cluster.control.fanout import Fanout, Reply
from cluster.transport import discovery
from cluster.transport.fleet import Member
from scheduler_plugin.config import SchedulerReconfigure, SchedulerStatus

logger = logging.getLogger("ray.serve")

_CAPACITY_PERIOD_S = 30


class Controller:
    async def __init__(self, spec: EngineSpec) -> None:  # type: ignore[misc]
        self._fanout = Fanout(discovery.follow(ENGINE), spec.scheduler, spec.settings.ack_timeout_s)
        await self._fanout.recover()
        self._converging = asyncio.create_task(self._fanout.converge())
        self._waiting = asyncio.create_task(_say_while_short_of_gpus(spec))

    async def join(self, member: Member, status: SchedulerStatus) -> Versioned:
        return self._fanout.join(member, status)

    async def read(self) -> Reply:
        return await self._fanout.read()

    async def change(
        self, change: SchedulerReconfigure | None, if_version: Container[int] | None
    ) -> Reply:
        return await self._fanout.change(change, if_version)

    async def check_health(self) -> None:
        if self._converging.done():
            self._converging.result()


async def _say_while_short_of_gpus(spec: EngineSpec) -> None:
    needed = spec.ranks * spec.gpus_per_rank
    while (present := ray.cluster_resources().get("GPU", 0)) < needed:
        logger.warning(
            "Waiting for capacity: the engines need %d GPUs, %d to a node at least, "
            "and the cluster has %d.",
            needed,
            spec.gpus_per_rank,
            present,
        )
        await asyncio.sleep(_CAPACITY_PERIOD_S)
