"""Raise the load on a running server at once, and time how soon the autopilot holds itl_ms.

The figures are the client's. Fixed limits can then be tried under the same load. The server's
settings are restored at the end. It loads the server heavily, so use one that nobody depends on.
"""

import argparse
import asyncio
import itertools
import time
from contextlib import AsyncExitStack
from dataclasses import asdict
from typing import Any

import aiohttp

from thinkserve import reporting
from thinkserve.bench.autopilot.steady_load import Period, SteadyLoad
from thinkserve.bench.common.running import traffic
from thinkserve.bench.speed.stream_clients import raw_session
from thinkserve.client.admin import AdminClient
from thinkserve.client.live_settings import describe, restoring
from thinkserve.client.openai_client import add_server_arguments, connect, find_model
from thinkserve.flag_types import count, counts, flag_adder, positive
from thinkserve.reporting import Result, console

_TOLERANCE = 1.1
_PERIODS = 15
"""How many rows of the timeline cover `--settle-s`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser)
    add("--itl-ms", "The target.", positive, 50, metavar="MS")
    add("--streams", "How many requests are open once the load has risen.", count, 200)
    add("--prompt-tokens", "The length of each prompt.", count, 16)
    add("--tokens", "The mean length of a reply.", count, 200)
    add("--settle-s", "How long a setting runs before it is measured.", positive, 45, metavar="S")
    add("--measure-s", "How long it is measured for.", positive, 20, metavar="S")
    add("--fixed-seqs", "Also try these values of max_num_seqs.", counts, unset="none")
    add("--fixed-budgets", "Also try these token budgets.", counts, unset="none")
    add_server_arguments(parser)
    reporting.add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    reporting.make_folder(args.output)
    with AdminClient(args.url, model=args.model) as admin, restoring(admin) as bounds:
        settings = admin.get("autopilot")["config"]
        try:
            admin.set("autopilot", {"enabled": False})
            result = asyncio.run(_measure(args, admin, bounds))
        finally:
            admin.set("autopilot", settings)
    reporting.publish("autopilot-live", result, args, _show, _plot)
    return 0


def seconds_to_hold(timeline: list[Result], itl_ms: float) -> float | None:
    """When the time between tokens came within a tenth of the target, and stayed there."""
    held = itertools.takewhile(lambda row: row["itl_ms"] <= _TOLERANCE * itl_ms, timeline[::-1])
    return min((row["at_s"] for row in held), default=None)


async def _measure(args: argparse.Namespace, admin: AdminClient, bounds: dict[str, Any]) -> Result:
    model, at_first = await find_model(connect(args)), 1 + args.streams // 20
    session = raw_session(args.url, args.api_key, aiohttp.ClientTimeout(sock_connect=30))
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(session)
        load = SteadyLoad(http, args.url, model.name, args.prompt_tokens, args.tokens)
        await stack.enter_async_context(traffic(load.send, at_first))
        await load.measure(args.measure_s / 4)
        targets = {"enabled": True, "itl_ms": args.itl_ms, "ttft_ms": None}
        await asyncio.to_thread(admin.set, "autopilot", targets)
        await load.measure(args.measure_s / 4)
        await stack.enter_async_context(traffic(load.send, args.streams - at_first))
        timeline, held = await _follow(load, admin, args)
        state = await asyncio.to_thread(admin.set, "autopilot", {"enabled": False})
        # The untuned server is measured last, because the autopilot learns even while it is off.
        await load.measure(args.measure_s / 2)
        untuned = await load.measure(args.measure_s / 2)
        fixed = []
        for change in _fixed_limits(args, bounds):
            await asyncio.to_thread(admin.set_scheduler, bounds | change)
            await load.measure(args.settle_s / 3)
            fixed.append({"change": change, **asdict(await load.measure(args.measure_s))})
    on_target = [row["tokens_per_s"] for row in fixed if row["itl_ms"] <= _TOLERANCE * args.itl_ms]
    return {
        "itl_ms": args.itl_ms,
        "streams": args.streams,
        "requests": load.requests,
        "untuned": asdict(untuned),
        "autopilot": asdict(held),
        "seconds_to_hold": seconds_to_hold(timeline, args.itl_ms),
        "fixed": fixed,
        "of_best_fixed": held.tokens_per_s / max(on_target) if on_target else None,
        "timeline": timeline,
        "decisions": state["decisions"],
    }


async def _follow(
    load: SteadyLoad, admin: AdminClient, args: argparse.Namespace
) -> tuple[list[Result], Period]:
    """A row for each period, and the figures of all the periods after `--settle-s` together."""
    began, timeline = time.monotonic(), list[Result]()

    async def follow_until(end_s: float) -> None:
        while time.monotonic() - began < end_s:
            period = await load.measure(args.settle_s / _PERIODS)
            limits = (await asyncio.to_thread(admin.get, "autopilot"))["limits"]
            timeline.append({"at_s": time.monotonic() - began, **asdict(period), **limits})

    await follow_until(args.settle_s)
    to_the_end = follow_until(args.settle_s + args.measure_s)
    held, _ = await asyncio.gather(load.measure(args.measure_s), to_the_end)
    return timeline, held


def _fixed_limits(args: argparse.Namespace, bounds: dict[str, Any]) -> list[dict[str, int]]:
    budgets = [
        {"max_num_seqs": min(budget, bounds["max_num_seqs"]), "max_num_batched_tokens": budget}
        for budget in args.fixed_budgets or ()
    ]
    return [*({"max_num_seqs": seqs} for seqs in args.fixed_seqs or ()), *budgets]


def _show(result: Result) -> None:
    title = f"{result['streams']} streams, with a target of {result['itl_ms']:g} ms"
    rows = reporting.table("", "between tokens, p90 ms", "tokens/s", title=title)
    named = [("untuned", result["untuned"]), ("autopilot", result["autopilot"])]
    for name, row in [*named, *((describe(row["change"]), row) for row in result["fixed"])]:
        rows.add_row(name, f"{row['itl_ms']:,.1f}", f"{row['tokens_per_s']:,.1f}")
    console.print(rows)
    if (seconds := result["seconds_to_hold"]) is None:
        console.print("It did not come within 10% of the target. See `thinkserve autopilot get`.")
    else:
        console.print(f"It was within 10% of the target from {seconds:.0f} s on.")
    if share := result["of_best_fixed"]:
        console.print(f"It gave {share:.0%} of the tokens/s of the best fixed limit within 10%.")
    console.print(f"None of {result['requests']:,} requests failed.")


def _plot(result: Result, figure: Any) -> None:
    rows = result["timeline"]
    panels = [["itl_ms"], ["max_num_seqs", "max_num_batched_tokens"], ["tokens_per_s"]]
    for axes, names in zip(figure.subplots(1, 3), panels, strict=True):
        for name in names:
            axes.plot([row["at_s"] for row in rows], [row[name] for row in rows], ".-", label=name)
        if names == ["itl_ms"]:
            axes.axhline(result["itl_ms"], color="black", linestyle="--", label="target")
        axes.set(xlabel="Seconds since the load rose")
        axes.set(**{"yscale": "log"} if len(names) > 1 else {"ylim": (0, None)})
        axes.legend()
