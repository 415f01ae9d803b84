"""A whole Gateway in the test's own process, over stand-in engines. It starts no Ray."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cache

import httpx
import uvicorn
from ray import cloudpickle
from vllm import AsyncEngineArgs
from vllm.v1.engine import EngineCoreOutput, FinishReason

from cluster.config import RoutingSpec
from cluster.messages import Versioned
from cluster.routing.pool import EnginePool
from cluster.stream import Delta
from cluster.transport.fleet import Fleet
from deployments.engine.spec import READ_ONLY_BY_A_GATEWAY
from deployments.gateway.all_ranks import AllRanks
from deployments.gateway.assembly import Assembly
from deployments.gateway.catalog import Model
from deployments.gateway.http.drain import Drain
from deployments.gateway.http.reporting.peers import Peers
from deployments.gateway.responses.stored import StoredResponses
from deployments.gateway.spec import GatewaySpec, ModelSpec
from deployments.gateway.tenants.tenancy import Tenancy
from deployments.settings import Settings, vllm_options
from tests.cluster.stand_ins import Replicas, Scripted
from tests.support.models import tiny_dense

ADMIN_KEY = "an-admin-key"


@dataclass
class LetterEngine(Scripted):
    """Writes the letter a up to `max_tokens`. Clear `running` to pause it."""

    name: str
    config: bytes
    requests: list = field(default_factory=list)
    active: set = field(default_factory=set)
    usage: list = field(default_factory=list)
    running: asyncio.Event = field(default_factory=asyncio.Event)

    async def pickled_config(self):
        return self.config

    async def record_usage(self, usage):
        self.usage += usage

    async def metrics(self):
        return []

    async def deltas(self, request, pool):
        self.requests.append(request)
        self.active.add(request.id)
        try:
            for left in reversed(range(request.core.sampling_params.max_tokens)):
                await self.running.wait()
                reason = None if left else FinishReason.LENGTH
                output = EngineCoreOutput(request.id, [letter()], finish_reason=reason)
                yield Delta(output, self.name, time.time())
                await asyncio.sleep(0)
        finally:
            self.active.discard(request.id)


@dataclass
class Rig:
    http: httpx.AsyncClient
    engines: list[LetterEngine]
    replicas: Replicas
    pool: EnginePool
    drain: Drain
    tenancy: Tenancy | None
    prefill: Replicas
    responses: StoredResponses


@cache
def letter():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(f"{tiny_dense()}/tokenizer.json").token_to_id("a")


def pickled_config(options):
    engine_args = AsyncEngineArgs.from_cli_args(vllm_options.parse(options))
    for option in READ_ONLY_BY_A_GATEWAY:
        setattr(engine_args, option, getattr(AsyncEngineArgs, option))
    return cloudpickle.dumps(engine_args.create_engine_config())


def model_spec(options, name="", early_exit=False, ack_timeout_s=5, ranks=1, config_hash=""):
    routing = RoutingSpec(config_hash, failover_wait_s=0, by_cache=False)
    return ModelSpec(options, routing, early_exit, ack_timeout_s, ranks, name=name)


async def with_one_model(spec, model, controller=None, peers=None):
    parts = Assembly(spec, controller, ADMIN_KEY, peers or Peers("0", Fleet()))
    await parts.start()
    parts.catalog.wanted[""] = model
    model.app = await parts.build(model)
    return parts


@asynccontextmanager
async def serving(app):
    """A client of `app`, over a real socket."""
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, interface="asgi3", log_config=None))
    task = asyncio.create_task(server.serve([listener]))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        async with httpx.AsyncClient(base_url=url, timeout=60, limits=httpx.Limits()) as http:
            yield http
    finally:
        server.should_exit = server.force_exit = True
        await task


@asynccontextmanager
async def gateway(
    settings=None,
    engines=1,
    engine_class=LetterEngine,
    peers=None,
    controller=None,
    prefill=None,
    **options,
):
    """`settings` are ours, by section, and `options` are vLLM's. `controller` is a handle.

    `prefill` has the stand-ins for prefill ranks, by name.
    """
    options = {"model": tiny_dense(), **options}
    config = pickled_config(options)
    replicas = Replicas()
    ranks = [await replicas.add(f"e{i}", engine_class(f"e{i}", config)) for i in range(engines)]
    for rank in ranks:
        rank.running.set()
    prefill_replicas, prefill_fleet = Replicas(), None
    if prefill is not None:
        for name, rank in prefill.items():
            await prefill_replicas.add(name, rank)
        for role, each in (("decode", replicas), ("prefill", prefill_replicas)):
            each.members = {name: replace(m, role=role) for name, m in each.members.items()}
        prefill_fleet = await prefill_replicas.fleet()
    pool = EnginePool(await replicas.fleet())
    ours = Settings(**settings or {})
    early_exit = ours.adaptive_compute
    only = model_spec(options, "", early_exit.enabled, ours.cluster.ack_timeout_s, engines)
    model = Model(only, vllm_options.parse(options), AllRanks(pool, prefill_fleet), pool)
    spec = GatewaySpec(options | ours.engine, ours.gateway, only)
    parts = await with_one_model(spec, model, controller, peers)
    await model.app.loop.configure_loop(Versioned(0, early_exit))
    try:
        async with serving(parts.open()) as http:
            ends = parts.drain, parts.tenancy, prefill_replicas, parts.responses
            yield Rig(http, ranks, replicas, pool, *ends)
    finally:
        if parts.tenancy:
            await parts.tenancy.close()
        model.app.front_end.shutdown()
        replicas.close()
        prefill_replicas.close()
