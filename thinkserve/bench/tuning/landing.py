"""Measure how long a scheduler change takes to reach every rank of a busy server.

A change has "landed" when the server's reply lists every rank at the new version, so the time
includes the reply's trip back. It is compared with the time of one engine step.
"""

import argparse
import asyncio
import itertools
import random
import time
from typing import Any, cast

import numpy as np

from thinkserve import reporting
from thinkserve.bench.common.running import traffic
from thinkserve.client.admin import AdminClient
from thinkserve.client.connection import add_api_key_argument, add_model_argument, add_url_argument
from thinkserve.client.live_settings import apply_everywhere, harmless_change, restoring
from thinkserve.client.openai_client import connect_to_thinkserve
from thinkserve.errors import UserError
from thinkserve.flag_types import count, flag_adder
from thinkserve.reporting import Result, console

BOUND_STEPS, BOUND_EXTRA_MS = 2, 100

_ANSWER_TOKENS = 64, 128
"""Answers differ in length, so that they do not all end in the same step."""
_MAX_PAUSE_S = 0.1
_START_TIMEOUT_S = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser)
    add("--changes", "Time N changes.", count, 100)
    add("--streams", "Keep N requests in flight for each rank.", count, 4)
    add_url_argument(parser)
    add_model_argument(parser)
    add_api_key_argument(parser)
    reporting.add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    reporting.make_folder(args.output)
    with AdminClient(args.url, model=args.model) as admin, restoring(admin) as original:
        result = asyncio.run(_measure(args, admin, original))
    reporting.publish("landing", result, args, _show, _plot)
    return 0


def summarise(step_ms: float, changes: list[dict[str, float]]) -> Result:
    def spread(name: str) -> dict[str, float]:
        figures = np.percentile([change[name] for change in changes], [50, 90, 100]).tolist()
        return dict(zip(("p50", "p90", "max"), figures, strict=True))

    bound_ms = BOUND_STEPS * step_ms + BOUND_EXTRA_MS
    return {
        "step_ms": step_ms,
        "bound_ms": bound_ms,
        "within_bound": sum(change["ms"] <= bound_ms for change in changes),
        "landing_ms": spread("ms"),
        "landing_steps": spread("steps"),
        "changes": changes,
    }


async def _measure(
    args: argparse.Namespace, admin: AdminClient, original: dict[str, Any]
) -> Result:
    async def ask(_: int) -> None:
        tokens = min(lengths.randint(*_ANSWER_TOKENS), cast(int, client.model.context) // 2)
        await client.greedy(["Count: 1, 2,"], tokens)

    lengths, ranks = random.Random(0), len(admin.get_scheduler()["replicas"])
    async with connect_to_thinkserve(args) as client, traffic(ask, args.streams * ranks):
        await _wait_until_every_rank_runs(admin)
        figures = await _time_changes(admin, original, args.changes)
    return {"model": client.model.name, "ranks": ranks, "streams": args.streams * ranks, **figures}


async def _time_changes(admin: AdminClient, original: dict[str, Any], total: int) -> Result:
    change_and_undo = itertools.cycle([harmless_change(original), original])
    pauses, changes = random.Random(0), []
    first, began = await asyncio.to_thread(admin.get_scheduler), time.monotonic()
    for _ in reporting.track(range(total), "changes"):
        await asyncio.sleep(pauses.uniform(0, _MAX_PAUSE_S))
        changes.append(await asyncio.to_thread(_time_change, admin, next(change_and_undo)))
    steps = _most_steps(first, await asyncio.to_thread(admin.get_scheduler), "steps")
    if steps == 0:
        raise UserError("No step ended during the run. Raise --changes.")
    return summarise(1000 * (time.monotonic() - began) / steps, changes)


def _time_change(admin: AdminClient, change: dict[str, Any]) -> dict[str, float]:
    before, sent = admin.get_scheduler(), time.monotonic()
    after = apply_everywhere(admin, change)
    ms = 1000 * (time.monotonic() - sent)
    return {"ms": ms, "steps": _most_steps(before, after, "applied_at_step")}


def _most_steps(before: dict[str, Any], after: dict[str, Any], field: str) -> int:
    start = {row["id"]: row["steps"] for row in before["replicas"]}
    if None in start.values() or start.keys() != {row["id"] for row in after["replicas"]}:
        raise UserError("A replica started or stopped during the run.")
    return max(row[field] - start[row["id"]] for row in after["replicas"])


async def _wait_until_every_rank_runs(admin: AdminClient) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while not all(r["running"] for r in (await asyncio.to_thread(admin.get_scheduler))["replicas"]):
        if time.monotonic() > deadline:
            raise UserError(f"After {_START_TIMEOUT_S} s, a rank still has no request.")
        await asyncio.sleep(_MAX_PAUSE_S)


def _show(result: Result) -> None:
    rows = reporting.table(f"To land on {result['ranks']} ranks", "p50", "p90", "max")
    rows.add_row("milliseconds", *(f"{ms:,.1f}" for ms in result["landing_ms"].values()))
    rows.add_row("steps (upper bound)", *(f"{n:.0f}" for n in result["landing_steps"].values()))
    console.print(rows)
    console.print(
        f"A step took {result['step_ms']:,.1f} ms with {result['streams']} requests in flight.\n"
        f"{result['within_bound']} of {len(result['changes'])} changes landed within "
        f"{BOUND_STEPS} steps plus {BOUND_EXTRA_MS} ms, which is {result['bound_ms']:,.1f} ms."
    )


def _plot(result: Result, figure: Any) -> None:
    axes = figure.subplots()
    axes.ecdf([change["ms"] for change in result["changes"]], label="changes")
    axes.axvline(result["step_ms"], color="grey", linestyle=":", label="one step")
    bound = f"{BOUND_STEPS} steps plus {BOUND_EXTRA_MS} ms"
    axes.axvline(result["bound_ms"], color="grey", linestyle="--", label=bound)
    axes.set(title=result["model"], xlabel="Time to land on every rank (ms)", ylabel="Share landed")
    axes.set_xlim(left=0)
    axes.legend(loc="lower right")
