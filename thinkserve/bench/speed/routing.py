"""Simulate what each routing finds cached, and how evenly it fills the ranks. Needs no server.

The trace has Mooncake's format: JSON Lines with `timestamp` in milliseconds, `input_length`,
`output_length`, and `hash_ids`, which name the prompt's blocks of 512 tokens. A file named .csv or
.csv.gz is read as by `bench tenants`, and its prompts share nothing.
"""

import argparse
import random
import time
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from cluster.messages import RankLoad, RankRoom
from cluster.routing.balance import Balancer, KnownRank
from cluster.routing.prefixes import PrefixIndex, keys_of
from scheduler_plugin.shares import NO_TENANT, Account
from thinkserve import reporting
from thinkserve.bench.common.jsonl import read_jsonl
from thinkserve.bench.common.validation import validated
from thinkserve.bench.speed.routing_simulation import RoutingSimulation, TracedRequest, traced
from thinkserve.bench.speed.tenants_trace import read_tenants_trace
from thinkserve.errors import UserError
from thinkserve.flag_types import count, counts, flag_adder, non_negative
from thinkserve.reporting import Result, console

_TIMED_RANKS, _TIMED_TOKENS, _TIMED_CHOICES = 64, 32_000, 200


class _Line(BaseModel):
    timestamp: float = Field(allow_inf_nan=False)
    input_length: PositiveInt
    output_length: NonNegativeInt
    hash_ids: list[int] = Field(max_length=32_768)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser)
    add("trace", "The requests. The file may be gzipped.", Path)
    add("--ranks", "How many ranks serve them.", count, 8)
    add("--gateways", "The numbers of Gateways to try.", counts, "1,4")
    add("--cache-tokens", "What each rank's cache holds.", count, 1_000_000)
    add("--tenants", "Share the conversations out among this many tenants.", count, 1)
    add("--from-s", "Leave out the requests that came before this time.", non_negative, 0)
    reporting.add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    requests = _read(args.trace, args.tenants, args.from_s)
    reporting.make_folder(args.output)
    has_prefixes = any(each.blocks for each in requests)
    routings = ("least_loaded", "cache_aware") if has_prefixes else ("cache_aware",)

    def row(routing: str, gateways: int, ranks: int = args.ranks, by_kv: bool = True) -> Result:
        tokens, by_cache = args.cache_tokens * args.ranks // ranks, routing == "cache_aware"
        simulation = RoutingSimulation(ranks, gateways, tokens, by_cache and has_prefixes, by_kv)
        return {"routing": routing, "gateways": gateways, **simulation.run(requests)}

    result = {
        "simulated": True,
        "requests": len(requests),
        "ranks": args.ranks,
        "tenants": len({each.account for each in requests}),
        "rows": [row(name, n) for name in routings for n in args.gateways],
        "rows_without_kv": [row("cache_aware", n, by_kv=False) for n in args.gateways],
        "pooled_cache": row("least_loaded", 1, ranks=1)["cached"] if has_prefixes else 0,
        "choice_us": _choice_us(),
    }
    reporting.publish("routing", result, args, _show, _plot)
    return 0


def _read(path: Path, tenants: int, from_s: float) -> list[TracedRequest]:
    if not path.name.lower().endswith((".csv", ".csv.gz")):
        requests = _read_conversations(path, tenants)
    elif tenants > 1:
        raise UserError(f"--tenants does not apply to {path}, which names its own tenants")
    else:
        requests = [
            traced(
                each.at_s, max(1, each.prompt_tokens), each.output_tokens, (), Account(each.tenant)
            )
            for each in read_tenants_trace(path)
        ]
    if from_s and not (requests := [each for each in requests if each.arrival_s >= from_s]):
        raise UserError(f"{path} holds no requests from {from_s:g} s on")
    return sorted(requests, key=lambda request: request.arrival_s)


def _read_conversations(path: Path, tenants: int) -> list[TracedRequest]:
    requests = []
    conversations: dict[tuple[int, ...], int] = {}
    for number, record in read_jsonl(path):
        line = validated(_Line, record, f"{path}, line {number}: ")
        lengths = line.input_length, line.output_length
        # The first block may be a system prompt, so the first two tell conversations apart.
        conversation = conversations.setdefault(tuple(line.hash_ids[:2]), len(conversations))
        account = Account(str(conversation % tenants))
        requests.append(traced(line.timestamp / 1000, *lengths, line.hash_ids, account))
    if not requests:
        raise UserError(f"{path} holds no requests")
    return requests


def _choice_us() -> float:
    """Hash a long prompt and choose its rank. Each rank has another share of it cached."""
    prompt = random.Random(0).choices(range(150_000), k=_TIMED_TOKENS)
    indexes = [PrefixIndex(_TIMED_TOKENS) for _ in range(_TIMED_RANKS)]
    for rank, index in enumerate(indexes, start=1):
        index.add(keys_of(prompt[: rank * _TIMED_TOKENS // _TIMED_RANKS], None, None))

    reports = [RankLoad({}, {}, {}, RankRoom(256, 1_000_000, n)) for n in range(_TIMED_RANKS)]
    balancer = Balancer("")

    def once() -> float:
        began = time.perf_counter()
        keys = keys_of(prompt, None, None)
        ranks = [KnownRank(str(n), reports[n], each.match(keys)) for n, each in enumerate(indexes)]
        indexes[int(balancer.choose(ranks, NO_TENANT, _TIMED_TOKENS).id)].add(keys)
        return 1e6 * (time.perf_counter() - began)

    return median(once() for _ in range(_TIMED_CHOICES))


def _show(result: Result) -> None:
    title = f"{result['requests']:,} requests on {result['ranks']} ranks, simulated"
    headings = "routing", "Gateways", "found cached", "most prefill", "most KV", "overfull"
    rows = reporting.table(*headings, "first token s", title=title)
    figures = (
        "{gateways} {cached:.1%} {busiest_rank:.2f} {heaviest_rank_kv:.3f} {overfull:.1%} "
        "{mean_first_token_s:.2f}"
    )
    for row in result["rows"]:
        rows.add_row(row["routing"], *figures.format_map(row).split())
    for row in result["rows_without_kv"]:
        rows.add_row("KV ignored", *figures.format_map(row).split())
    console.print(rows)
    console.print(
        '"Most" is the top rank over the mean. "Overfull" is the share of the time in which a '
        "rank holds more than its cache, and so would preempt."
    )
    if result["pooled_cache"]:
        console.print(f"One pooled cache of the same size finds {result['pooled_cache']:.1%}.")
    console.print(
        f"A choice among {_TIMED_RANKS} ranks for {_TIMED_TOKENS:,} tokens takes "
        f"{result['choice_us']:.0f} µs here."
    )


def _plot(result: Result, figure: Any) -> None:
    cached, held = figure.subplots(2, 1, sharex=True)
    rows = [
        *result["rows"],
        *(row | {"routing": "KV ignored"} for row in result["rows_without_kv"]),
    ]
    names = [f"{row['routing']}\nGateways: {row['gateways']}" for row in rows]
    cached.bar(names, [100 * row["cached"] for row in rows])
    cached.axhline(
        100 * result["pooled_cache"], color="grey", linestyle="--", label="one pooled cache"
    )
    cached.set(
        title=f"{result['ranks']} ranks, simulated", ylabel="Found cached (%)", ylim=(0, None)
    )
    cached.legend(loc="center left")
    held.bar(names, [row["heaviest_rank_kv"] for row in rows])
    held.set(ylabel="Most KV / mean", ylim=(1, None))
    held.tick_params(axis="x", labelsize="small")
