"""Find how many requests a second a server sustains, with early exit off and on.

It finds the load that saturates the server, and measures the same prompts under it in each arm.
It changes no setting, but fills the server for the whole run. Run the same command again to resume.
"""

import argparse
import asyncio
import random
import resource
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from thinkserve.bench.accuracy.arms import (
    EFFORTS,
    OFF,
    Arm,
    add_arm_arguments,
    parse_arms,
    try_out,
)
from thinkserve.bench.accuracy.batch_figures import ArmRun, compare
from thinkserve.bench.capacity import output
from thinkserve.bench.capacity.bottleneck import server_figures
from thinkserve.bench.capacity.estimate import rates
from thinkserve.bench.capacity.load import SaturatedRun, Tick, saturate
from thinkserve.bench.capacity.server_state import ServerState
from thinkserve.bench.capacity.work import Work
from thinkserve.bench.common.journal import Journal
from thinkserve.bench.common.publishing import Result, publish
from thinkserve.bench.common.running import Bar, progress_bar
from thinkserve.bench.common.workload import Sample, Workload, add_workload_arguments
from thinkserve.client.openai_api import Reply
from thinkserve.client.openai_client import Client, connect
from thinkserve.errors import UserError
from thinkserve.flag_types import count, flag_adder

_OTHER_OPEN_FILES = 64
_TRIALS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser, "capacity")
    add_arm_arguments(parser, default="off,medium", budgets="budget:TOKENS")
    add = flag_adder(parser)
    add("--requests", "Measure N requests in each arm. More narrow the intervals.", count, 200)
    add("--gpus", "All the server's GPUs, prefill groups' too, for requests a GPU-hour.", count)
    add("--max-concurrency", "Never keep more than N requests open.", count, 4000)


def run(args: argparse.Namespace) -> int:
    arms = parse_arms(args.arms, args.adaptive_compute)
    if any(arm.matches for arm in arms):
        raise UserError("--arms: give a budget as budget:TOKENS; `bench batch` finds an equal one")
    if arms[0].name != OFF:
        raise UserError("--arms must include off, with which the others are compared")
    if args.requests < 2:
        raise UserError("--requests must be at least 2 for there to be an interval")
    _allow_connections(args.max_concurrency)
    result = asyncio.run(_measure(args, Workload(args), arms))
    publish(args, result, output.as_text, output.draw)
    return 0


def _allow_connections(connections: int) -> None:
    """Raise the limit on open files, which is often 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, connections + _OTHER_OPEN_FILES), hard)
        )
    except (ValueError, OverflowError):
        raise UserError(
            f"--max-concurrency {connections} needs more open files than the {hard} that "
            "`ulimit -Hn` allows"
        ) from None


async def _measure(args: argparse.Namespace, workload: Workload, arms: list[Arm]) -> Result:
    # A random choice, because files are often sorted by subject or difficulty.
    pool = workload.samples(max(args.requests, len(workload.problems)))
    samples = random.Random(args.seed).sample(pool, args.requests)
    async with connect(args) as client:
        options = workload.options(client.model, "requests", "max_concurrency", "adaptive_compute")
        with Journal(args.output, "capacity", options) as journal:
            await _check_early_exit(client, arms, map(workload.request, samples[:_TRIALS]))
            # An arm is saved only when whole, because the load that it had built up is gone.
            for arm in arms:
                if all(row["arm"] != arm.name for row in journal.rows):
                    with progress_bar(arm.name, len(samples)) as bar:
                        target = _ArmOnServer(client, workload, samples, arm, bar)
                        done = await saturate(
                            target, len(samples), args.max_concurrency, target.show
                        )
                    journal.add({"arm": arm.name, **asdict(done)})
    runs = {row["arm"]: _read_run(row) for row in journal.rows}
    return {
        "model": client.model.name,
        "dataset": workload.name,
        "problems": len({sample.problem.id for sample in samples}),
        "options": options,
        "gpus": args.gpus,
        "arms": _figures(args, arms, runs, samples),
    }


async def _check_early_exit(
    client: Client, arms: list[Arm], requests: Iterable[Mapping[str, Any]]
) -> None:
    """It must run on one of `requests`. A log may also hold some that switch thinking off."""
    for request in requests:
        replies = zip(arms, await try_out(client, arms, request), strict=True)
        if all(reply.report for arm, reply in replies if arm.name in EFFORTS):
            return
    raise UserError(
        "early exit did not run on any trial request. The server must be thinkserve, "
        "and the model's thinking must be on."
    )


class _ArmOnServer:
    """Sends one arm's requests, and shows how far they are."""

    def __init__(
        self, client: Client, workload: Workload, samples: Sequence[Sample], arm: Arm, bar: Bar
    ) -> None:
        self._client, self._workload, self._samples = client, workload, samples
        self._arm, self._bar = arm, bar
        self._salt = secrets.token_hex(16)
        self._times_asked: Counter[str] = Counter()
        self._unused_seed = max(sample.seed for sample in samples)

    async def send(self, index: int, is_measured: bool, reply: Reply) -> None:
        sample = self._samples[index]
        if not is_measured:
            self._unused_seed += 1
            sample = replace(sample, seed=self._unused_seed)
        # Different problems share a salt, and so a cached system prompt. A repeat gets a new one.
        self._times_asked[sample.problem.id] += 1
        salt = {"cache_salt": f"{self._salt}-{self._times_asked[sample.problem.id]}"}
        fields = self._arm.stating(sample.problem.kind_to_state).fields
        try:
            await self._client.chat_into(
                reply, {**self._workload.request(sample), **fields, **salt}
            )
        except UserError as error:
            raise UserError(
                f"arm {self._arm.name}, {sample}: {error}\nA rate with failed requests would "
                "mislead. If the server or a proxy limits open requests, lower --max-concurrency."
            ) from None
        if is_measured:
            self._bar.advance()

    async def state(self) -> ServerState:
        return ServerState.parse(await self._client.metrics())

    def show(self, tick: Tick, is_saturated: bool) -> None:
        load = f"{tick.open_requests:,} open, KV {tick.state.kv_usage:.0%}"
        speed = f"{tick.work.tokens / tick.seconds:,.0f} tokens/s"
        self._bar.note(f"{load}, {speed if is_saturated else 'filling'}")


def _read_run(row: Mapping[str, Any]) -> SaturatedRun:
    ticks = [
        Tick(**tick | {"work": Work(*tick["work"]), "state": ServerState(**tick["state"])})
        for tick in row["ticks"]
    ]
    return SaturatedRun([Reply(**reply) for reply in row["replies"]], ticks)


def _figures(
    args: argparse.Namespace,
    arms: Sequence[Arm],
    runs: Mapping[str, SaturatedRun],
    samples: Sequence[Sample],
) -> list[Result]:
    problems = [sample.problem for sample in samples]
    servers = {name: server_figures(run.ticks, args.max_concurrency) for name, run in runs.items()}
    replies = [ArmRun(a, runs[a.name].replies, servers[a.name].pop("saturated_s")) for a in arms]
    capacities = rates(runs, [problem.id for problem in problems], OFF)
    figures = []
    for arm, of_replies in zip(arms, compare(replies, problems), strict=True):
        capacity = capacities[arm.name]
        hourly = args.gpus and 3600 * capacity["requests_per_s"] / args.gpus
        figures.append(
            of_replies | capacity | {"requests_per_gpu_hour": hourly} | servers[arm.name]
        )
    return figures
