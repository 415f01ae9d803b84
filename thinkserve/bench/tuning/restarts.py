"""Run one grid twice, live and with a restart for each point, and compare the overheads.

This starts and stops the server itself. In --command, {NAME} stands for that setting's value.
For the live sweep it starts with each setting's largest value, which becomes the ceiling.
"""

import argparse
import asyncio
import secrets
import shlex
import time
from contextlib import AbstractContextManager
from statistics import mean
from typing import Any

from deployments.gateway import admin_key
from thinkserve import reporting
from thinkserve.bench.common.server_process import started
from thinkserve.bench.tuning import grid
from thinkserve.bench.tuning.grid import THROUGHPUT, Point, Settings
from thinkserve.bench.tuning.serve_load import ServeLoad, add_load_arguments
from thinkserve.bench.tuning.sweep import add_grid_argument, sweep
from thinkserve.client.admin import REFUSED, AdminClient
from thinkserve.client.connection import add_model_argument, add_url_argument, server_root
from thinkserve.client.live_settings import describe
from thinkserve.client.openai_client import connect_to_thinkserve, find_model
from thinkserve.errors import UserError
from thinkserve.flag_types import count, flag_adder
from thinkserve.reporting import Result, console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_grid_argument(parser)
    add = flag_adder(parser)
    example = "'thinkserve serve MODEL --max-num-seqs {max_num_seqs}'"
    add("--command", f"The command that starts a server at --url, as in {example}.", required=True)
    add("--restarts", "Restart for the first N points only.", count, unset="all")
    add("--start-timeout", "Wait up to N seconds for each start.", count, 1800)
    add_url_argument(parser)
    add_model_argument(parser)
    reporting.add_output_arguments(parser)
    add_load_arguments(parser)


def run(args: argparse.Namespace) -> int:
    points = grid.parse_grid(args.grid)
    largest = {name: max(point[name] for point in points) for name in points[0]}
    command_for(args.command, largest)  # Refuse a bad --command before any server starts.
    reporting.make_folder(args.output)
    load, key = ServeLoad(args), admin_key.find() or secrets.token_urlsafe()

    with _server(args, largest, key), AdminClient(args.url, key, args.model) as admin:
        model = asyncio.run(find_model(connect_to_thinkserve(args)))
        live = grid.measured(list(sweep(admin, model, load, points)))
    chosen = reporting.track(live[: args.restarts], "restarts")
    restarted = [_restart(args, point["settings"], key, load) for point in chosen]

    live_s, restart_s = (mean(p["overhead_s"] for p in way) for way in (live, restarted))
    result = {
        "model": model.name,
        "load": load.summary,
        "live_overhead_s": live_s,
        "restart_overhead_s": restart_s,
        "ratio": restart_s / live_s,
        "live": live,
        "restarted": restarted,
    }
    reporting.publish("restarts", result, args, _show, _plot)
    return 0


def command_for(template: str, settings: Settings) -> list[str]:
    try:
        words = shlex.split(template)
    except ValueError as error:
        raise UserError(f"--command: {error}.", REFUSED) from None
    for name, value in settings.items():
        if (placeholder := f"{{{name}}}") not in template:
            raise UserError(f"--command needs {placeholder}, so that restarts set it.", REFUSED)
        words = [word.replace(placeholder, str(value)) for word in words]
    return words


def _server(args: argparse.Namespace, settings: Settings, key: str) -> AbstractContextManager:
    command, log = command_for(args.command, settings), args.output / "restarts.log"
    environment = {admin_key.VARIABLE: key}
    return started(command, server_root(args.url), environment, log, args.start_timeout)


def _restart(args: argparse.Namespace, settings: Settings, key: str, load: ServeLoad) -> Point:
    with _server(args, settings, key) as process:
        figures = load.run(asyncio.run(find_model(connect_to_thinkserve(args))))
        loaded = time.monotonic()
    start_s, stop_s = process.start_s, time.monotonic() - loaded
    overhead = {"start_s": start_s, "stop_s": stop_s, "overhead_s": start_s + stop_s}
    return {"settings": settings, **overhead, **figures}


def _show(result: Result) -> None:
    rows = reporting.table("", "overhead s\nlive", "\nrestart", "tokens/s\nlive", "\nrestart")
    for pair in zip(result["live"], result["restarted"], strict=False):
        overheads = (f"{point['overhead_s']:,.3f}" for point in pair)
        throughputs = (f"{point[THROUGHPUT]:,.1f}" for point in pair)
        rows.add_row(describe(pair[0]["settings"]), *overheads, *throughputs)
    console.print(rows)
    console.print(
        f"Live: {result['live_overhead_s']:,.3f} s a point, over {len(result['live'])} points.\n"
        f"Restarting: {result['restart_overhead_s']:,.1f} s a point, over "
        f"{len(result['restarted'])}. That is {result['ratio']:,.0f} times as much."
    )


def _plot(result: Result, figure: Any) -> None:
    axes = figure.subplots()
    for way, label in (("restarted", "start and stop"), ("live", "reconfigure and reset caches")):
        axes.plot([point["overhead_s"] for point in result[way]], "o", label=label)
    labels = [", ".join(map(str, point["settings"].values())) for point in result["live"]]
    axes.set_xticks(range(len(labels)), labels)
    axes.set(title=result["model"], xlabel=", ".join(result["live"][0]["settings"]))
    axes.set(ylabel="Overhead a point (s)", yscale="log")
    axes.legend()
