"""Raise the token rate until one Gateway fills its core.

A whole rehearsal costs more than the Gateway does, so on few cores it cannot get there. Here the
Gateway is real and has a core to itself. A stand-in behind a real link sends its tokens.
"""

import asyncio
import multiprocessing
import os
import socket
import time
from dataclasses import dataclass

import aiohttp
import psutil
import uvloop
from ray import cloudpickle
from rich.console import Console
from vllm import AsyncEngineArgs
from vllm.v1.engine import EngineCoreOutput, FinishReason

from cluster.routing.pool import EnginePool
from cluster.stream import Delta
from cluster.transport.fleet import Fleet
from deployments.gateway.all_ranks import AllRanks
from deployments.gateway.catalog import Model
from deployments.gateway.dispatch import Dispatcher
from deployments.gateway.http.listener import Listener
from deployments.gateway.spec import GatewaySpec
from deployments.replica import starting
from deployments.settings import Settings, vllm_options
from tests.cluster.stand_ins import Replicas, eventually
from tests.deployments.gateway.rig import letter, model_spec, with_one_model
from tests.support.models import tiny_dense
from thinkserve.client import openai_api
from thinkserve.reporting import table

STREAMS, SECONDS = 512, 5
RATES = [thousands * 1000 for thousands in (5, 10, 15, 20, 25, 30, 40, 50, 60, 80, 100, 120, 160)]
FULL = 0.95


def _vllm_args():
    return vllm_options.parse({"model": tiny_dense(), "reasoning_parser": "deepseek_r1"})


class SteppedSource:
    """Stands in for AdaptiveCompute, and for the Engine from which a Gateway gets its config."""

    def __init__(self):
        self.config = AsyncEngineArgs.from_cli_args(_vllm_args()).create_engine_config()
        self.streams = {}

    async def pickled_config(self):
        return cloudpickle.dumps(self.config)

    async def record_usage(self, usage):
        pass

    async def generate(self, request, deliver):
        ended = asyncio.Event()
        self.streams[request.id] = deliver, ended
        await ended.wait()
        last = EngineCoreOutput(request.id, [letter()], finish_reason=FinishReason.LENGTH)
        deliver(Delta(last, "source", time.time()))

    async def step(self, times, step_s):
        began, token = time.perf_counter(), letter()
        for number in range(1, times):
            now = time.time()
            for request_id, (send, _) in self.streams.items():
                send(Delta(EngineCoreOutput(request_id, [token]), "source", now))
            await asyncio.sleep(began + number * step_s - time.perf_counter())
        while self.streams:
            self.streams.popitem()[1][1].set()


@dataclass(frozen=True)
class Found:
    tokens_per_s: float
    tokens_per_chunk: float
    busy: float


def run_gateway(member, bound, cpu):
    async def serve():
        with starting():
            engines, adaptive = Fleet(), Fleet()
            for fleet in (engines, adaptive):
                fleet.update([member])
            pool, args = EnginePool(engines), _vllm_args()
            model = Model(
                model_spec({}, early_exit=True), args, AllRanks(pool), Dispatcher(pool, adaptive)
            )
            spec = GatewaySpec({"disable_uvicorn_access_log": True}, Settings().gateway, model.spec)
            parts = await with_one_model(spec, model)
        Listener(parts.open()).open(bound)
        await asyncio.Event().wait()

    os.sched_setaffinity(0, [cpu])
    uvloop.run(serve())


async def measure(http, source, gateway, rate, fields):
    async def chat():
        body = {"messages": [{"role": "user", "content": "a"}], **openai_api.STREAMED, **fields}
        async with http.post(openai_api.CHAT, json=body) as response:
            return await response.read()

    chats = asyncio.gather(*(chat() for _ in range(STREAMS)))
    await eventually(lambda: len(source.streams) == STREAMS)
    steps, spent, began = SECONDS * rate // STREAMS, sum(gateway.cpu_times()), time.perf_counter()
    await source.step(steps, STREAMS / rate)
    replies = await chats
    seconds, spent = time.perf_counter() - began, sum(gateway.cpu_times()) - spent
    tokens = steps * STREAMS
    assert sum(map(openai_api.tokens_delivered, replies)) == tokens, replies[0][-500:]
    chunks = sum(reply.count(b'"reasoning":"') for reply in replies)
    return Found(tokens / seconds, tokens / chunks, spent / seconds)


async def main():
    own_cpu, gateways_cpu, *_ = os.sched_getaffinity(0)
    replicas, bound = Replicas(), socket.create_server(("127.0.0.1", 0), backlog=STREAMS)
    source = await replicas.add("source", SteppedSource())
    process = multiprocessing.get_context("spawn").Process(
        target=run_gateway, args=(replicas.members["source"], bound, gateways_cpu), daemon=True
    )
    process.start()
    os.sched_setaffinity(0, [own_cpu])
    gateway, url = psutil.Process(process.pid), f"http://127.0.0.1:{bound.getsockname()[1]}"
    rows = table("chunks", "sent, tokens/s", "delivered", "tokens/chunk", "Gateway busy")
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        await measure(http, source, gateway, RATES[0], {})  # A warm-up.
        for name, fields in (("unmerged", {"stream_interval": 1}), ("merged", {})):
            for rate in RATES:
                found = await measure(http, source, gateway, rate, fields)
                figures = f"{found.tokens_per_s:,.0f}", f"{found.tokens_per_chunk:.2f}"
                rows.add_row(name, f"{rate:,}", *figures, f"{found.busy:.0%}")
                if found.busy >= FULL:
                    break
    Console().print(rows)


if __name__ == "__main__":
    uvloop.run(main())
