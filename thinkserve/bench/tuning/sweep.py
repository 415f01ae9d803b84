"""Try a grid of scheduler settings on a running server, under load from `vllm bench serve`.

The settings in force are measured first and last, as the baseline that a point must beat.
They are restored at the end, also on Ctrl-C, unless --apply keeps better ones.
Exit codes: 0, done; 1, the server cannot be used; 2, the grid is invalid; 5, neither a point
nor the baseline meets the targets.
"""

import argparse
import asyncio
import time
from collections.abc import Iterator, Sequence

from thinkserve.bench.tuning import grid, sweep_output
from thinkserve.bench.tuning.grid import Point, Settings
from thinkserve.bench.tuning.serve_load import ServeLoad, add_load_arguments
from thinkserve.client.admin import REFUSED, AdminClient
from thinkserve.client.connection import add_model_argument, add_url_argument
from thinkserve.client.live_settings import apply_everywhere, describe, restoring
from thinkserve.client.openai_api import Model
from thinkserve.client.openai_client import connect_to_thinkserve, find_model
from thinkserve.errors import UserError
from thinkserve.flag_types import flag_adder, non_negative
from thinkserve.reporting import Result, add_output_arguments, make_folder, progress_bar, publish

NONE_ON_TARGET = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_grid_argument(parser)
    add = flag_adder(parser)
    meaning = f"A limit for the best point; may be repeated. Any of {', '.join(grid.LATENCIES)}."
    add("--target", meaning, default=[], unset="none", action="append", metavar="LATENCY=MS")
    meaning = "How much more throughput than the baseline a point needs to beat it."
    add("--min-gain", meaning, non_negative, 3, metavar="PERCENT")
    add("--apply", "Keep the best point's settings, if it beats the baseline.", bool)
    add_url_argument(parser)
    add_model_argument(parser)
    add_output_arguments(parser)
    add_load_arguments(parser)


def add_grid_argument(parser: argparse.ArgumentParser) -> None:
    meaning = "A live setting and its values. Every combination is tried, and is called a point."
    parser.add_argument("grid", nargs="+", metavar="NAME=VALUE,VALUE", help=meaning)


def run(args: argparse.Namespace) -> int:
    settings, targets = grid.parse_grid(args.grid), grid.parse_targets(args.target)
    if args.apply and not targets:
        raise UserError("--apply needs a --target, such as p99_ttft_ms=500.", REFUSED)
    make_folder(args.output)

    points: list[Point] = []
    baseline_runs: list[Point] = []
    model = asyncio.run(find_model(connect_to_thinkserve(args)))
    with AdminClient(args.url, model=args.model) as admin:
        original = admin.get_scheduler()["config"]
        load = ServeLoad(args)
        result = {"model": model.name, "load": load.summary, "original": original}
        result |= {"targets": targets, "min_gain": args.min_gain / 100, "best": None, "gain": None}
        result |= {"applied": False, "complete": False}
        in_force = {name: original[name] for name in settings[0]}
        try:
            with restoring(admin):
                # The first run may be cold, and the second shows how far the figures drift.
                baseline_runs.extend(sweep(admin, model, load, [in_force]))
                points.extend(sweep(admin, model, load, settings))
                baseline_runs.extend(sweep(admin, model, load, [in_force]))
            result["complete"] = True
        finally:
            if grid.measured(points):  # An interrupted sweep keeps what it has measured.
                result |= _compare(points, baseline_runs, result)
                try:
                    if args.apply and result["best"] not in (None, in_force):
                        apply_everywhere(admin, result["best"])
                        result["applied"] = True
                finally:
                    publish("sweep", result, args, sweep_output.show, sweep_output.plot)
    return NONE_ON_TARGET if targets and result["best"] is None else 0


def sweep(
    admin: AdminClient, model: Model, load: ServeLoad, points: Sequence[Settings]
) -> Iterator[Point]:
    """Measure each of `points`. The last one's settings stay in force."""
    refusals = []
    with progress_bar() as progress:
        task = progress.add_task("", total=len(points))
        for done, settings in enumerate(points):
            progress.update(task, completed=done, description=describe(settings))
            try:
                overhead = _prepare(admin, settings)
            except UserError as error:
                if error.exit_code != REFUSED:
                    raise
                refusals.append(str(error))
                yield {"settings": settings, "refused": str(error)}
            else:
                yield {"settings": settings, **overhead, **load.run(model)}
    if len(refusals) == len(points):
        raise UserError(f"The server refused every point. The first: {refusals[0]}", REFUSED)


def _prepare(admin: AdminClient, settings: Settings) -> dict[str, float | bool]:
    began = time.monotonic()
    apply_everywhere(admin, settings)
    reconfigured = time.monotonic()
    try:
        admin.reset_prefix_cache()
        was_reset = True
    except UserError:  # Other clients' requests hold KV blocks. The report warns of this.
        was_reset = False
    ready = time.monotonic()
    return {
        "reconfigure_s": reconfigured - began,
        "cache_reset_s": ready - reconfigured,
        "overhead_s": ready - began,
        "cache_was_reset": was_reset,
    }


def _compare(points: list[Point], baseline_runs: list[Point], result: Result) -> Result:
    """The points and the baseline, and which is best if the sweep was complete."""
    targets, in_force = result["targets"], baseline_runs[0]["settings"]
    runs = grid.measured([*baseline_runs, *(p for p in points if p["settings"] == in_force)])
    baseline = grid.baseline_of(runs, targets)
    front = grid.pareto_front([baseline, *points], "p99_ttft_ms", "p99_itl_ms")
    figures: Result = {
        "baseline": baseline | {"pareto": baseline in front},
        "baseline_runs": runs,
        "points": [point | {"pareto": point in front} for point in points],
    }
    best = grid.winner(points, baseline, targets, result["min_gain"])
    if best and targets and result["complete"]:
        figures |= {"best": best["settings"], "gain": grid.gain(best, baseline)}
    return figures
