"""Real Gateways, a real Controller and real ranks' adapters, over stand-in cores. It starts no Ray.

A stand-in writes the letter in its adapter's weights. It reads them from their path for each token,
as a worker does that has had to evict them.
"""

import asyncio
import json
import time
from collections import defaultdict
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

from ray import cloudpickle
from tokenizers import Tokenizer
from vllm.config import LoRAConfig
from vllm.v1.engine import EngineCoreOutput, FinishReason

from cluster.config import ENGINE, GATEWAY, PREFILL_ENGINE
from cluster.routing.load import Load
from cluster.routing.pool import EnginePool
from cluster.stream import Delta
from cluster.transport.fleet import Fleet
from deployments.controller.adapters.keeper import AdapterKeeper
from deployments.controller.adapters.model import ModelAdapters
from deployments.controller.adapters.service import ADAPTERS, AdapterSetup
from deployments.controller.fanout import FanoutContext
from deployments.controller.records import Records
from deployments.controller.resources import LiveResources
from deployments.engine import lora
from deployments.engine.adapter_files import AdapterFiles
from deployments.engine.rank_adapters import RankAdapters
from deployments.gateway.all_ranks import AllRanks
from deployments.gateway.assembly import Assembly
from deployments.gateway.catalog import Model
from deployments.gateway.http.reporting.peers import Peers
from deployments.gateway.model_keeper import ModelKeeper
from deployments.gateway.spec import GatewaySpec
from deployments.settings import Settings, vllm_options
from deployments.versions import version_of
from tests.cluster.stand_ins import Replicas, Scripted, eventually
from tests.deployments.controller.rig import MemoryStore
from tests.deployments.gateway.rig import ADMIN_KEY, model_spec, pickled_config, serving
from tests.support.models import tiny_dense

ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
BASE = "z"
"""What the model writes with no adapter."""


@cache
def _token_of(letter):
    return Tokenizer.from_file(f"{tiny_dense()}/tokenizer.json").token_to_id(letter)


@cache
def _config_of(name):
    """The CPU platform would refuse to build a config with LoRA."""
    config = cloudpickle.loads(pickled_config({"model": tiny_dense(), "served_model_name": [name]}))
    config.lora_config = LoRAConfig()
    return cloudpickle.dumps(config)


class CoreClient:
    """Set `failure` to have each load fail, and clear `answers` to have it wait."""

    def __init__(self):
        self.loaded, self.failure, self.calls, self.answers = {}, "", 0, asyncio.Event()
        self.answers.set()

    async def call_utility_async(self, _method, request):
        self.calls += 1
        await self.answers.wait()
        if not self.failure:
            self.loaded[request.lora_int_id] = weights_of(request)
        return self.failure

    async def remove_lora_async(self, id_):
        del self.loaded[id_]


def weights_of(request):
    return Path(request.lora_path, "adapter_model.safetensors").read_text() if request else BASE


class Rank(Scripted):
    """A stream stops after its first token while `running` is clear."""

    def __init__(self, name, model, files):
        self.name, self.model, self.core, self.files = name, model, CoreClient(), files
        self.adapters = RankAdapters(self.core, files)
        self.requests, self.running = [], asyncio.Event()
        self.running.set()

    @property
    def weights(self):
        return sorted(self.core.loaded.values())

    async def pickled_config(self):
        return _config_of(self.model)

    async def add_lora(self, request):
        await self.adapters.add(request)

    async def record_usage(self, usage):
        pass

    async def deltas(self, request, pool):
        named = request.core.lora_request
        async with self.adapters.using(named) if named else nullcontext() as own:
            self.requests.append(own)
            for left in reversed(range(request.core.sampling_params.max_tokens)):
                tokens, reason = [_token_of(weights_of(own))], None if left else FinishReason.LENGTH
                output = EngineCoreOutput(request.id, tokens, finish_reason=reason)
                yield Delta(output, self.name, time.time())
                await self.running.wait()


class Gateway:
    def __init__(self, http, keeper, catalog):
        self.http, self.keeper, self.catalog = http, keeper, catalog

    def load(self, name, path, model=None, **fields):
        body = {"lora_name": name, "lora_path": str(path), **fields}
        return self._change("/v1/load_lora_adapter", body, model)

    def unload(self, name, model=None):
        return self._change("/v1/unload_lora_adapter", {"lora_name": name}, model)

    async def names(self, **request):
        return [
            card["id"] for card in (await self.http.get("/v1/models", **request)).json()["data"]
        ]

    async def ask(self, model, **request):
        """The text, or the status of a refusal."""
        body = {"model": model, "prompt": [7], "max_tokens": 2}
        reply = await self.http.post("/v1/completions", json=body, **request)
        return reply.json()["choices"][0]["text"] if reply.is_success else reply.status_code

    async def begin(self, model, ranks):
        """Open a stream that `ranks` hold after one token. Await the result for its text."""
        before = sum(len(rank.requests) for rank in ranks)
        for rank in ranks:
            rank.running.clear()
        body = {"model": model, "prompt": [7], "max_tokens": 4, "stream": True}
        reply = asyncio.create_task(self.http.post("/v1/completions", json=body))
        await eventually(lambda: sum(len(rank.requests) for rank in ranks) > before)

        async def text():
            lines = (await reply).text.split("\n\n")
            chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
            return "".join(each["text"] for chunk in chunks for each in chunk.get("choices", ()))

        return asyncio.create_task(text())

    def _change(self, path, body, model):
        return self.http.post(path, json=body, headers=ADMIN, params=model and {"model": model})


class Cluster(AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.store, self.gateways = folder, MemoryStore(), []
        self.replicas = defaultdict(Replicas)
        """The Gateways, and each model's ranks by (model, kind)."""
        self.ack_timeout_s, self.may_sleep, self.is_needed = 60, False, asyncio.Event()
        self.callback(lambda: [each.close() for each in self.replicas.values()])

    def __getattr__(self, method):
        """A Serve handle to the Controller."""
        call = getattr(self.__dict__["controller"], method)
        return SimpleNamespace(remote=lambda *args: asyncio.create_task(call(*args)))

    async def deploy(self, **options_by_name):
        """Give the Gateways these models, and start a new Controller. It starts no rank."""
        self.specs = {}
        for name, own in options_by_name.items():
            options = {
                "model": tiny_dense(),
                "served_model_name": [name],
                "enable_lora": True,
            } | own
            spec = model_spec(options, name, config_hash=version_of(options))
            routing = replace(spec.routing, failover_wait_s=60)
            self.specs[name] = replace(spec, routing=routing, may_sleep=self.may_sleep)
        for gateway in self.gateways:
            gateway.keeper.update(list(self.specs.values()))
        await self.start_controller()

    async def start_controller(self):
        records, models = await Records.take_over(self.store, 1), {}
        gateways = await self.replicas[GATEWAY].fleet()
        for name, spec in self.specs.items():
            hashes = dict.fromkeys((ENGINE, PREFILL_ENGINE), spec.routing.config_hash)
            ranks = {kind: await self.replicas[name, kind].fleet() for kind in hashes}
            context = FanoutContext(records, hashes, self.ack_timeout_s, name)
            setup = AdapterSetup.of(vllm_options.parse(spec.options))
            models[name] = ModelAdapters(setup, ranks, gateways, context)
        self.controller = LiveResources([], gateways, records, AdapterKeeper(models))
        await self.controller.adapters.start()

    async def run_rounds(self):
        """As many as it takes to free an adapter that nothing uses."""
        for each in [*self.controller.adapters.models.values()] * 2:
            await each.run_round()

    async def start_rank(self, name, model="base", kind=ENGINE, node=None, before_joining=None):
        """It has a node of its own, unless `node` names that of another."""
        files = AdapterFiles(self.folder / f"node-{node or name}")
        self.callback(files.close)
        spec, replicas, rank = (
            self.specs[model],
            self.replicas[model, kind],
            Rank(name, model, files),
        )
        known = await self.controller.known_modules(model, spec.routing.config_hash)
        for each in lora.named_at_start(vllm_options.parse(spec.options)):
            await rank.adapters.load_at_start(each, known)
        if before_joining:
            await before_joining()
        await replicas.add(name, rank)
        (endpoint := replicas.endpoints[name]).also_serve(rank.adapters)
        labels = {"model": model, "config_hash": spec.routing.config_hash}
        member = replace(replicas.members.pop(name), **labels)
        await self.controller.adapters.admit(kind, member)
        endpoint.publish(Load().report()._replace(missing_adapters=rank.adapters.missing))
        replicas.members[name] = member
        replicas.announce()
        for gateway in self.gateways if kind == ENGINE else ():
            await eventually(partial(_reaches, gateway.catalog.wanted[model], name))
        return rank

    async def kill(self, rank):
        """Its locks go, and its copies stay."""
        for hold in rank.files._holds.values():
            hold.close()
        (replicas := self.replicas[rank.model, ENGINE]).kill(rank.name)
        fleets = replicas._fleets
        await eventually(lambda: all(rank.name not in f.linked | f.relinking for f in fleets))

    async def start_gateway(self, settings=None, **server_options):
        name, replicas = f"gateway-{len(self.gateways)}", self.replicas[GATEWAY]
        spec = GatewaySpec(server_options, Settings(gateway=settings or {}).gateway, None)
        parts = Assembly(spec, self, ADMIN_KEY, peers := Peers(name, Fleet()))
        member = await peers.offer("127.0.0.1")
        await parts.start()
        if parts.tenancy:
            self.push_async_callback(parts.tenancy.close)

        async def start(model):
            app = await parts.build(model)
            await self.controller.adapters.admit(GATEWAY, replace(member, model=model.name))
            return app

        keeper = ModelKeeper(parts.catalog, self._connect, start, parts.close)
        keeper.update(list(self.specs.values()))
        self.callback(keeper.update, [])
        await keeper.wait_for_those_that_are_up()
        assert await self.controller.admit(ADAPTERS, member) is None
        replicas.members[name], replicas.endpoints[name] = member, peers.endpoint
        replicas.announce()
        http = await self.enter_async_context(serving(parts.open()))
        self.gateways.append(gateway := Gateway(http, keeper, parts.catalog))
        return gateway

    def _connect(self, spec):
        pool = EnginePool(self.replicas[spec.name, ENGINE].follow(), spec.routing.config_hash, 60)

        async def report(is_needed):
            if is_needed:
                self.is_needed.set()

        return Model(spec, vllm_options.parse(spec.options), AllRanks(pool), pool, report)


def _reaches(model, rank):
    link = model.ranks.decode.fleet.linked.get(rank)
    return model.app and link and link[1].notice
