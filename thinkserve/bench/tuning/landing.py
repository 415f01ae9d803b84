"""Measure how long a scheduler change takes to reach every rank of a busy server.

A change has "landed" when the server's reply lists every rank at the new version, so the time
includes the reply's trip back. It is compared with the time of one engine step.
"""

import argparse
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from rich.console import Console

from thinkserve import reporting
from thinkserve.client.admin import AdminClient
from thinkserve.client.completions import Completions
from thinkserve.client.connection import add_api_key_argument, add_url_argument
from thinkserve.client.live_settings import apply_everywhere, harmless_change, restoring
from thinkserve.errors import UserError
from thinkserve.flag_types import count, flag_adder
from thinkserve.reporting import Result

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
    add_api_key_argument(parser)
    reporting.add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    reporting.make_folder(args.output)
    with AdminClient(args.url) as admin, Completions(args.url, args.api_key) as server:
        ranks = len(admin.get_scheduler()["replicas"])
        with _traffic(server, args.streams * ranks) as check_traffic, restoring(admin) as original:
            _wait_until_every_rank_runs(admin, check_traffic)
            step_ms, changes = _time_changes(admin, original, args.changes)
    result = {"model": server.model, "ranks": ranks, "streams": args.streams * ranks}
    reporting.publish("landing", result | summarise(step_ms, changes), args, _show, _plot)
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


def _time_changes(
    admin: AdminClient, original: dict[str, Any], total: int
) -> tuple[float, list[dict[str, float]]]:
    """The mean step time over the run, and what each change took."""
    change_and_undo = itertools.cycle([harmless_change(original), original])
    pauses = random.Random(0)
    changes: list[dict[str, float]] = []
    first, began = admin.get_scheduler(), time.monotonic()
    with reporting.progress_bar() as progress:
        for _ in progress.track(range(total), description="changes"):
            time.sleep(pauses.uniform(0, _MAX_PAUSE_S))
            before, sent = admin.get_scheduler(), time.monotonic()
            after = apply_everywhere(admin, next(change_and_undo))
            ms = 1000 * (time.monotonic() - sent)
            changes.append({"ms": ms, "steps": _most_steps(before, after, "applied_at_step")})
    steps = _most_steps(first, admin.get_scheduler(), "steps")
    if steps == 0:
        raise UserError("No step ended during the run. Raise --changes.")
    return 1000 * (time.monotonic() - began) / steps, changes


def _most_steps(before: dict[str, Any], after: dict[str, Any], field: str) -> int:
    start = {row["id"]: row["steps"] for row in before["replicas"]}
    if None in start.values() or start.keys() != {row["id"] for row in after["replicas"]}:
        raise UserError("A replica started or stopped during the run.")
    return max(row[field] - start[row["id"]] for row in after["replicas"])


@contextmanager
def _traffic(server: Completions, streams: int) -> Iterator[Callable[[], None]]:
    """Keep requests in flight. Yields a function that raises the error of any that failed."""
    done = threading.Event()

    def keep_asking(seed: int) -> None:
        lengths = random.Random(seed)
        while not done.is_set():
            tokens = min(lengths.randint(*_ANSWER_TOKENS), server.max_model_len // 2)
            server.greedy(["Count: 1, 2,"], tokens)

    def check() -> None:
        for client in clients:
            if client.done():
                client.result()

    with ThreadPoolExecutor(streams) as pool:
        clients = [pool.submit(keep_asking, seed) for seed in range(streams)]
        try:
            yield check
        finally:
            done.set()
    check()


def _wait_until_every_rank_runs(admin: AdminClient, check_traffic: Callable[[], None]) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    while not all(row["running"] for row in admin.get_scheduler()["replicas"]):
        check_traffic()
        if time.monotonic() > deadline:
            raise UserError(f"After {_START_TIMEOUT_S} s, a rank still has no request.")
        time.sleep(_MAX_PAUSE_S)


def _show(result: Result, console: Console) -> None:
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
