"""Start the default CPU app and `vllm serve` in turn, with the same engine options.

It times each from the command to a healthy server, and then watches it stand idle.
"""

import argparse
import time
from statistics import median
from typing import Any

from rich.console import Console

from deployments.defaults import default_options
from thinkserve import flag_types
from thinkserve.bench.speed.contenders import serving
from thinkserve.client.live_settings import sigterm_as_interrupt
from thinkserve.reporting import (
    Result,
    add_output_arguments,
    add_repeats_argument,
    make_folder,
    progress_bar,
    publish,
    table,
)

_SERVERS = ("vllm", "thinkserve")
_SETTLE_S = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", help="Serve this on one rank instead. Download it first.")
    add(
        "--idle-s",
        type=flag_types.positive,
        default=30,
        help="Watch each idle server for this long. Default: 30, Ray's slowest timer.",
    )
    add_repeats_argument(parser)
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    make_folder(args.output)
    default = default_options({}, on_cpu=True, gpus=0, has_deep_ep=False)
    options = {"model": args.model} if args.model else default
    # What thinkserve chooses for a rank of one device. vLLM's own choice may add a process.
    options["distributed_executor_backend"] = "uni"
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in _SERVERS}
    with sigterm_as_interrupt(), progress_bar() as progress:
        for name in progress.track(_SERVERS * args.repeats, description="starts"):
            runs[name].append(_start(name, options, args))
    servers = {
        name: {figure: median(run[figure] for run in own) for figure in own[0]} | {"runs": own}
        for name, own in runs.items()
    }
    ours, theirs = (median(run["start_s"] for run in runs[name]) for name in ("thinkserve", "vllm"))
    result = {"options": options, "servers": servers, "ratio": ours / theirs}
    publish("startup", result, args, _show, _plot)
    return 0


def _start(name: str, options: dict[str, Any], args: argparse.Namespace) -> dict[str, float]:
    with serving(name, options, args.output / "startup.log") as (_, process):
        time.sleep(_SETTLE_S)
        before, began = process.cpu_seconds(), time.monotonic()
        time.sleep(args.idle_s)
        idle_cores = (process.cpu_seconds() - before) / (time.monotonic() - began)
        return {"start_s": process.start_s, "idle_cores": idle_cores}


def _show(result: Result, console: Console) -> None:
    rows = table("server", "start s", "idle, % of a core", title=result["options"]["model"])
    for name, server in result["servers"].items():
        rows.add_row(name, f"{server['start_s']:.1f}", f"{100 * server['idle_cores']:.1f}")
    console.print(rows)
    console.print(f"thinkserve takes {result['ratio']:.2f} times as long to start.")


def _plot(result: Result, figure: Any) -> None:
    titles = {"start_s": "Time to start (s)", "idle_cores": "Cores used while idle"}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for server, figures in result["servers"].items():
            axes.bar(server, figures[name])
            axes.plot([server] * len(figures["runs"]), [run[name] for run in figures["runs"]], "k.")
        axes.set(title=title)
