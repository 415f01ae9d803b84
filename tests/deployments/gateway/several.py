"""A Gateway with a `models` section, in the test's own process, over stand-in engines."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import replace

from cluster.config import ENGINE, deployment_name
from cluster.routing.pool import EnginePool
from cluster.transport.fleet import Fleet
from deployments.gateway.all_ranks import AllRanks
from deployments.gateway.assembly import Assembly
from deployments.gateway.catalog import Model
from deployments.gateway.http.reporting.peers import Peers
from deployments.gateway.model_keeper import ModelKeeper
from deployments.gateway.serve_watch import watch_starts
from deployments.gateway.spec import GatewaySpec
from deployments.settings import Settings, vllm_options
from deployments.versions import version_of
from tests.cluster.stand_ins import Replicas, eventually
from tests.deployments.gateway.rig import (
    ADMIN_KEY,
    LetterEngine,
    model_spec,
    pickled_config,
    serving,
)
from tests.support.models import tiny_dense


class SeveralModels:
    def __init__(self, parts):
        self.parts, self.engines, self.disconnected = parts, {}, []
        self.replicas = defaultdict(Replicas)
        self.keeper = ModelKeeper(parts.catalog, self._connect, parts.build, self._disconnect)
        self.needed, self.statuses = defaultdict(list), {}
        """What Serve's autoscaler has been told of each model, and what Serve says of them."""
        self._specs = {}

    def deploy(self, **options_by_name):
        """A redeploy. It starts no engine. A model with `sleeps` has that limit on a wait."""
        self._specs = {}
        for name, own in options_by_name.items():
            options = {"model": tiny_dense(), "served_model_name": [name], **own}
            wait_s = options.pop("sleeps", None)
            spec = model_spec(options, name, config_hash=version_of(options))
            if wait_s is not None:
                routing = replace(spec.routing, failover_wait_s=wait_s)
                spec = replace(spec, routing=routing, may_sleep=True)
            self._specs[name] = spec
        self.keeper.update(list(self._specs.values()))

    async def start_engine(self, name, engine_class=LetterEngine, config=None):
        """Returns once the Gateway has tried to build the model's app."""
        spec, replicas = self._specs[name], self.replicas[name]
        id_ = f"{name}-{spec.routing.config_hash[:6]}-{len(replicas.endpoints)}"
        engine = await replicas.add(id_, engine_class(id_, config or pickled_config(spec.options)))
        engine.running.set()
        labels = {"model": name, "config_hash": spec.routing.config_hash}
        replicas.members[id_] = replace(replicas.members[id_], **labels)
        replicas.announce()
        self.engines[name], model = engine, self.parts.catalog.wanted[name]
        await eventually(lambda: model.is_settled.is_set() and model.ranks.decode.can_generate)
        return engine

    async def kill_engine(self, name):
        self.replicas[name].kill(self.engines[name].name)
        await eventually(lambda: not self.parts.catalog.wanted[name].ranks.decode.can_generate)

    def _connect(self, spec):
        pool = EnginePool(self.replicas[spec.name].follow(), spec.routing.config_hash)

        async def report(is_needed):
            self.needed[spec.name].append(is_needed)

        return Model(spec, vllm_options.parse(spec.options), AllRanks(pool), pool, report)

    async def start_statuses(self):
        return {deployment_name(ENGINE, name): each for name, each in self.statuses.items()}

    def _disconnect(self, model):
        self.parts.close(model)
        self.disconnected.append(model.name)


@asynccontextmanager
async def several_models(settings=None, controller=None, peers=None, **server_options):
    """`settings` are ours, by section, and `server_options` are vLLM's."""
    spec = GatewaySpec(server_options, Settings(**settings or {}).gateway, None)
    parts = Assembly(spec, controller, ADMIN_KEY, peers or Peers("0", Fleet()))
    await parts.start()
    rig = SeveralModels(parts)
    watching = asyncio.create_task(watch_starts(parts.catalog, rig.start_statuses))
    try:
        async with serving(parts.open()) as rig.http:
            yield rig
    finally:
        watching.cancel()
        rig.keeper.update([])
        if parts.tenancy:
            await parts.tenancy.close()
        for replicas in rig.replicas.values():
            replicas.close()
