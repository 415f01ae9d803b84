"""The live resources from their routes to stand-in replicas behind real links. It starts no Ray."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import httpx
from fastapi import FastAPI

from cluster.config import ADAPTIVE_COMPUTE, ENGINE, GATEWAY, PREFILL_ENGINE
from cluster.messages import Allowance, Chains, LoopReport
from deployments.adaptive.config import AdaptiveSettings
from deployments.adaptive.reading.task import Task
from deployments.controller.fanout import FanoutContext
from deployments.controller.records import Records
from deployments.controller.resources import RESOURCES, LiveResources, StartingValues, resources_of
from deployments.engine.autopilot import PilotedRank
from deployments.engine.prefill_time import PrefillTime
from deployments.gateway.early_exit.live_loop import LiveLoop
from deployments.gateway.http.live_resources import resource_router
from deployments.gateway.tenants.config import NOBODY
from deployments.settings import Settings
from scheduler_plugin.config import (
    Ceiling,
    Limits,
    LiveConfig,
    SchedulerReconfigure,
    SchedulerStatus,
)
from scheduler_plugin.step_log import Step
from tests.cluster.stand_ins import Replicas
from tests.deployments.adaptive.audit.audits import SERVED, made_up_audit

SCHEDULER, EARLY_EXIT, AUTOPILOT = "/admin/scheduler", "/admin/adaptive-compute", "/admin/autopilot"
PREFILL_SCHEDULER = "/admin/scheduler?role=prefill"


def no_evidence(tenant):
    return Allowance()


class MemoryStore:
    """Stands in for Ray's key-value store. Clear `answers` to have calls hang."""

    def __init__(self):
        self.values, self.is_down, self.answers = {}, False, asyncio.Event()
        self.answers.set()

    async def get(self, key):
        await self._answer()
        return self.values.get(key)

    async def put(self, key, value, overwrite=True):
        is_new = key not in self.values
        if not self.is_down and (is_new or overwrite):
            self.values[key] = value  # A write may land although its answer never comes.
        await self._answer()
        return is_new

    async def delete(self, key):
        await self._answer()
        self.values.pop(key, None)

    async def keys(self, prefix):
        await self._answer()
        return [key for key in self.values if key.startswith(prefix)]

    async def _answer(self):
        await asyncio.sleep(0)
        await self.answers.wait()
        if self.is_down:
            raise ConnectionError("The store is down.")


class Rank:
    """Keeps the engine core's rules for a change. Each step of its 32 requests takes 100 ms."""

    def __init__(self, ceiling=64, max_model_len=4096):
        sizes = Ceiling(max_num_seqs=ceiling, max_num_batched_tokens=2048)
        boot = LiveConfig(**dict(sizes), long_prefill_token_threshold=0, policy="fcfs")
        limits = Limits(ceiling=sizes, max_model_len=max_model_len)
        self.status = SchedulerStatus(
            version=0, config=boot, boot=boot, limits=limits, running=0, waiting=0, steps=0
        )
        self.autopilot, self.queued = PilotedRank(self._take_steps), []
        self.prefill_time = PrefillTime()
        self.between_steps = asyncio.Event()
        self.between_steps.set()

    async def read_status(self):
        await self.between_steps.wait()
        return self.status

    last_status = read_status

    async def config_to_keep(self):
        return b"ceiling %d" % self.status.limits.ceiling.max_num_seqs

    async def reconfigure(self, config, version):
        if not self.between_steps.is_set():
            await asyncio.Event().wait()  # This one is lost, so only a repeat can land.
        if version >= self.status.version:
            self.status.limits.check(config := self.status.limits.within_ceiling(config))
            self.status = self.status.model_copy(update={"config": config, "version": version})
        return self.status

    def gauge(self, name, **labels):
        samples = (sample for family in self.autopilot.series() for sample in family.samples)
        wanted = f"thinkserve_autopilot_{name}", labels
        return next(sample.value for sample in samples if (sample.name, sample.labels) == wanted)

    async def _take_steps(self, max_age_s, background_slots):
        await self.between_steps.wait()
        return [Step(n / 10, 0.1, 32, 32) for n in range(20)], [], self.queued


class Loop:
    def __init__(self, tenants=("",)):
        self.tenants, self.cuts = tenants, None

    async def cuttable_chains(self):
        return dict.fromkeys(self.tenants, Chains([1000]))

    async def apply_cuts(self, cuts):
        self.cuts = cuts


class Cluster:
    """One application. Set `config_hash` to deploy other engine options."""

    def __init__(self):
        names = ENGINE, PREFILL_ENGINE, GATEWAY, ADAPTIVE_COMPUTE
        self.replicas = {name: Replicas() for name in names}
        self.ranks, self.gateways = {}, {}
        self.store, self.deployed_at, self.config_hash = MemoryStore(), 1, ""
        self.ack_timeout_s, self.may_sleep = 60, False
        app = FastAPI()
        for each in RESOURCES:
            app.include_router(
                resource_router(
                    each.name,
                    each.change_body,
                    self,
                    lambda _: SimpleNamespace(name="", ack_timeout_s=60),
                )
            )
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gateway")

    async def call(self, method, *args):
        return await getattr(self.controller, method.__name__)(*args)

    async def start_controller(self, prefill_scheduler=None, **sections):
        """`sections` hold starting values. That of `scheduler.max_num_seqs` is 32 unless given."""
        settings = Settings(**{"scheduler": {"max_num_seqs": 32}} | sections)
        start = StartingValues(settings.scheduler, settings.adaptive_compute, settings.autopilot)
        if prefill_scheduler is not None:
            start = replace(start, prefill_scheduler=SchedulerReconfigure(**prefill_scheduler))
        fleets = {name: await replicas.fleet() for name, replicas in self.replicas.items()}
        records = await Records.take_over(self.store, self.deployed_at)
        hashes = {name: self._hash_of(name) for name in fleets}
        context = FanoutContext(records, hashes, self.ack_timeout_s, may_sleep=self.may_sleep)
        self.controller = LiveResources(
            resources_of(start, fleets, context), fleets[GATEWAY], records
        )
        self.scheduler, self.early_exit, self.autopilot = map(
            self.resource, (SCHEDULER, EARLY_EXIT, AUTOPILOT)
        )
        await self.controller.start()

    def resource(self, path):
        return next(each for at, each in self.controller.by_address.items() if str(at) == path)

    async def start_engine(self, name, is_listed=True, deployment=ENGINE, **limits):
        rank = self.ranks[name] = await self.replicas[deployment].add(name, Rank(**limits))
        for service in (rank.autopilot, rank.prefill_time):
            self.replicas[deployment].endpoints[name].also_serve(service)
        await self._join(deployment, name, is_listed)
        return rank

    async def start_gateway(self, name, model=SERVED):
        loop = LiveLoop(AdaptiveSettings(), replace(model, config_hash=self.config_hash))
        self.gateways[name] = await self.replicas[GATEWAY].add(name, loop)
        await self._join(GATEWAY, name, is_listed=True)
        return loop

    def kill(self, deployment):
        for name in list(self.replicas[deployment].members):
            self.replicas[deployment].kill(name)

    def finish(self, gateway, count, audit=None, tenant=NOBODY, **made_up):
        """End `count` audited requests."""
        loop = self.gateways[gateway]
        options = loop.options_for({"adaptive_compute": True}, Task(), tenant)
        for _ in range(count):
            loop.record(
                options, LoopReport(audit=audit or made_up_audit(**made_up)), 0, tenant.name
            )

    async def state(self, path=EARLY_EXIT):
        return (await self.http.get(path)).json()

    async def patch(self, path=EARLY_EXIT, **change):
        return await self.http.patch(path, json=change)

    def close(self):
        for replicas in self.replicas.values():
            replicas.close()

    def _hash_of(self, deployment):
        return self.config_hash + ("prefill" if deployment == PREFILL_ENGINE else "")

    async def _join(self, deployment, name, is_listed):
        replicas = self.replicas[deployment]
        replicas.members[name] = replace(
            replicas.members[name], config_hash=self._hash_of(deployment)
        )
        assert await self.controller.admit(deployment, replicas.members[name]) is None
        if is_listed:
            replicas.announce()
