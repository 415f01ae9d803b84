"""Simulate how long tenants wait when one more floods the server. Needs no server.

The trace is a CSV file with the columns at_s, tenant, prompt_tokens, thinking_tokens and
answer_tokens. The flood's requests are drawn from it.
"""

import argparse
import math
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from thinkserve import reporting
from thinkserve.bench.speed.tenants_simulation import Arrival, SimulatedPool
from thinkserve.bench.speed.tenants_trace import read_tenants_trace
from thinkserve.flag_types import count, flag_adder, non_negative, positive
from thinkserve.reporting import Result, console

_FLOOD = "the flood"
_LIGHT_SHARE = 0.05
_GROUPS = "light", "heavy", "flood"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser)
    add("trace", "The tenants' requests. The file may be gzipped.", Path)
    add("--slots", "How many requests run at once.", count, 2570)
    add("--step-ms", "How long a step takes.", positive, 50)
    add("--flood", "How many requests the flood sends at once.", count, 5000)
    add("--flood-at-s", "When it sends them.", non_negative, 600)
    reporting.add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    step_s = args.step_ms / 1000
    usual = _read(args.trace, step_s)
    reporting.make_folder(args.output)
    at = math.ceil(args.flood_at_s / step_s)
    flood = random.Random(0).choices(usual, k=args.flood)
    arrivals = [*usual, *(each._replace(step=at, tenant=_FLOOD) for each in flood)]
    arrivals.sort(key=lambda each: each.step)
    group_of = _groups(usual) | {_FLOOD: "flood"}

    def row(order: str) -> Result:
        pool = SimulatedPool(arrivals, args.slots, is_fair=order == "fair")
        pool.run()
        waits: dict[str, list[float]] = {}
        for number, steps in pool.waits.items():
            waits.setdefault(group_of[arrivals[number].tenant], []).append(steps * step_s)
        p90 = {group: float(np.percentile(each, 90)) for group, each in waits.items()}
        longest = {group: max(each) for group, each in waits.items()}
        figures = {"wait_p90_s": p90, "longest_wait_s": longest, "displaced": pool.displaced}
        return {"order": order, **figures}

    result = {
        "simulated": True,
        "requests": len(arrivals),
        "tenants": dict(Counter(group_of.values())),
        "rows": [row("first come"), row("fair")],
    }
    reporting.publish("tenants", result, args, _show, _plot)
    return 0


def _read(path: Path, step_s: float) -> list[Arrival]:
    return [
        Arrival(math.ceil(line.at_s / step_s), line.tenant, line.prompt_tokens, line.output_tokens)
        for line in read_tenants_trace(path)
    ]


def _groups(arrivals: Sequence[Arrival]) -> dict[str, str]:
    tokens = Counter[str]()
    for each in arrivals:
        tokens[each.tenant] += each.output_tokens
    light = _LIGHT_SHARE * tokens.total()
    return {tenant: "light" if own < light else "heavy" for tenant, own in tokens.items()}


def _show(result: Result) -> None:
    groups = [group for group in _GROUPS if group in result["tenants"]]
    title = f"Seconds that {result['requests']:,} requests waited, simulated: p90 (longest)"
    headings = (f"{group} ({result['tenants'][group]})" for group in groups)
    rows = reporting.table("order", *headings, "gave way", title=title)
    for row in result["rows"]:
        waits = (f"{row['wait_p90_s'][g]:.2f} ({row['longest_wait_s'][g]:.2f})" for g in groups)
        rows.add_row(row["order"], *waits, f"{row['displaced']:,}")
    console.print(rows)
    console.print(f"A light tenant has under {_LIGHT_SHARE:.0%} of the trace's output tokens.")


def _plot(result: Result, figure: Any) -> None:
    axes = figure.subplots()
    groups = [group for group in _GROUPS if group in result["tenants"]]
    for shift, row in zip((-0.2, 0.2), result["rows"], strict=True):
        waits = [row["wait_p90_s"][group] for group in groups]
        bars = axes.bar(np.arange(len(groups)) + shift, waits, width=0.4, label=row["order"])
        axes.bar_label(bars, fmt="%.2f")
    axes.set_xticks(range(len(groups)), groups)
    axes.set(title="Tenants beside a flood, simulated", ylabel="Wait, 90th percentile (s)")
    axes.legend()
