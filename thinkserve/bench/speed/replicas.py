"""Time a reconfiguration's fan-out and a routing choice over many simulated replicas.

The Controller's fan-out, the pool and the loopback links are real. The replicas are simulated in
this process and answer at once, as does the store. So the figures include no engine step, no
write to Ray's key-value store, and no network.
"""

import argparse
import asyncio
import logging
import resource
import time
from contextlib import ExitStack
from statistics import median
from types import SimpleNamespace
from typing import Any, cast

from cluster.config import ENGINE
from cluster.messages import Demand, RankLoad, RankRoom
from cluster.routing.pool import EnginePool
from cluster.services import EngineService
from cluster.stream import GenerationRequest
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Endpoint
from deployments.controller.fanout import FanoutContext
from deployments.controller.records import Records
from deployments.controller.scheduler import DesiredScheduler, SchedulerFanout
from scheduler_plugin.config import LiveConfig, SchedulerReconfigure, SchedulerStatus
from thinkserve import reporting
from thinkserve.bench.common.idle_scheduler import idle_status
from thinkserve.errors import UserError
from thinkserve.flag_types import counts, flag_adder
from thinkserve.reporting import Result, console

_TIMEOUT_S = 30
_CHOICES = 1000
_FILES_PER_REPLICA = 3  # A listening socket, and both ends of a link.
_SPARE_FILES = 64


class _SimulatedReplica:
    def __init__(self) -> None:
        self._status = idle_status(max_num_seqs=256, budget=8192)

    async def last_status(self) -> SchedulerStatus:
        return self._status

    async def reconfigure(self, config: LiveConfig, version: int) -> SchedulerStatus:
        self._status = self._status.model_copy(update={"config": config, "version": version})
        return self._status


class _SimulatedRecords:
    async def load(self, name: str) -> None:
        return None

    async def save(self, name: str, value: bytes) -> None:
        return None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag_adder(parser)("--replicas", "The numbers of replicas to try.", counts, "8,64,256")
    reporting.add_repeats_argument(parser)
    reporting.add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    files = _FILES_PER_REPLICA * max(args.replicas) + _SPARE_FILES
    if files > (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]):
        raise UserError(f"That needs {files} open files, and `ulimit -n` is {limit}.")
    reporting.make_folder(args.output)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    rows = [asyncio.run(_measure(replicas, args.repeats)) for replicas in args.replicas]
    reporting.publish("replicas", {"simulated": True, "rows": rows}, args, _show, _plot)
    return 0


async def _measure(replicas: int, repeats: int) -> dict[str, float]:
    with ExitStack() as stack:
        members = []
        for index in range(replicas):
            endpoint = Endpoint(_SimulatedReplica())
            await endpoint.start("127.0.0.1")
            stack.callback(endpoint.close)
            room = RankRoom(slots=256, capacity=1_000_000, held=index)
            endpoint.publish(RankLoad({"another pool": Demand(index)}, {}, {}, room))
            members.append(Member(str(index), endpoint.address, group=str(index)))
        fleet = Fleet[EngineService]()
        stack.callback(fleet.close)
        fleet.update(members)
        context = FanoutContext(cast(Records, _SimulatedRecords()), {ENGINE: ""}, _TIMEOUT_S)
        fanout = SchedulerFanout(DesiredScheduler(SchedulerReconfigure()), fleet, context)
        await fanout.start()
        pool = EnginePool(fleet)
        return {
            "replicas": replicas,
            "fanout_ms": median([await _change_ms(fanout, turn) for turn in range(repeats)]),
            "route_us": median(_route_us(pool) for _ in range(repeats)),
        }


async def _change_ms(fanout: SchedulerFanout, turn: int) -> float:
    began = time.perf_counter()
    reply = await fanout.change(SchedulerReconfigure(max_num_seqs=1 + turn % 2), None)
    if reply.status != 200:
        raise UserError(f"A change did not reach every replica within {_TIMEOUT_S} s.")
    return 1e3 * (time.perf_counter() - began)


def _route_us(pool: EnginePool) -> float:
    core = SimpleNamespace(data_parallel_rank=None, prompt_token_ids=[0], lora_request=None)
    request = GenerationRequest(core)
    began = time.perf_counter()
    for _ in range(_CHOICES):
        pool.route(request)
    return 1e6 * (time.perf_counter() - began) / _CHOICES


def _show(result: Result) -> None:
    rows = reporting.table("simulated replicas", "reconfiguration ms", "routing choice µs")
    for row in result["rows"]:
        rows.add_row(str(row["replicas"]), f"{row['fanout_ms']:.1f}", f"{row['route_us']:.1f}")
    console.print(rows)


def _plot(result: Result, figure: Any) -> None:
    titles = {"fanout_ms": "A reconfiguration (ms)", "route_us": "A routing choice (µs)"}
    rows = result["rows"]
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        axes.plot([row["replicas"] for row in rows], [row[name] for row in rows], "o-")
        axes.set(title=title, xlabel="Simulated replicas", ylim=(0, None))
