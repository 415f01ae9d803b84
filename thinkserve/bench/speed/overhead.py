"""Start bare vLLM, Ray Serve LLM and thinkserve in turn, and time streamed completions.

The model has one layer and random weights, so that the serving layer is what differs.
ray-llm-direct and thinkserve-haproxy run Ray's HAProxy, which listens on every interface.
"""

import argparse
import importlib.util
import os
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from rich.progress import Progress

from thinkserve.bench.common.server_process import Started
from thinkserve.bench.speed import one_layer, overhead_output
from thinkserve.bench.speed.contenders import CONTENDERS, serving
from thinkserve.bench.speed.stream_load import StreamLoad
from thinkserve.client.live_settings import sigterm_as_interrupt
from thinkserve.errors import UserError
from thinkserve.flag_types import count, flag_adder
from thinkserve.reporting import (
    add_output_arguments,
    add_repeats_argument,
    make_folder,
    medians,
    progress_bar,
    publish,
)


class Case(NamedTuple):
    streams: int
    requests: int
    tokens: int
    fields: dict[str, Any] | None = None


_CASES = {"1 stream": Case(1, 20, 4), "32 streams": Case(32, 64, 128)}
_OUR_CASES = {
    "320 streams": Case(320, 320, 128),
    "32 streams, loop on": Case(32, 64, 128, {"adaptive_compute": {"token_interval": 10**6}}),
    "32 streams, unmerged": Case(32, 64, 128, {"stream_interval": 1}),
}
_PROCESS_TITLES = {"gateway": "ServeReplica:default:Gateway", "proxy": "ProxyActor"}
_MEMORY_SAMPLES = 10
_DEFAULT_SERVERS = "vllm,thinkserve,thinkserve-proxy,ray-llm,ray-llm-direct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flag_adder(parser)
    meaning = f"The servers to compare. Any of {', '.join(CONTENDERS)}."
    add("--servers", meaning, _names, _DEFAULT_SERVERS, metavar="NAME,NAME")
    add("--memory-requests", "Follow thinkserve's memory over N more requests.", count, 10_000)
    add_repeats_argument(parser)
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    has_ray_llm = all(map(importlib.util.find_spec, ("pandas", "pyarrow")))
    if not has_ray_llm and any(CONTENDERS[name].is_ray_llm for name in args.servers):
        raise UserError(
            "Ray Serve LLM needs the `ray-llm` extra: `pip install '.[ray-llm]'`. "
            "Or leave it out with --servers vllm,thinkserve."
        )
    make_folder(args.output)
    with sigterm_as_interrupt(), tempfile.TemporaryDirectory() as folder, progress_bar() as bar:
        options = one_layer.write(Path(folder)) | {
            "max_num_seqs": max(case.streams for case in _OUR_CASES.values()),
            "max_num_batched_tokens": 2048,
            "distributed_executor_backend": "uni",
        }
        servers = {name: _measure(name, options, args, bar) for name in args.servers}
    result = {"cores": len(os.sched_getaffinity(0)), "repeats": args.repeats, "servers": servers}
    result["ratios"] = overhead_output.ratios(servers)
    publish("overhead", result, args, overhead_output.show, overhead_output.plot)
    return 0


def _measure(
    name: str, options: dict[str, Any], args: argparse.Namespace, bar: Progress
) -> dict[str, Any]:
    cases = _CASES | (_OUR_CASES if CONTENDERS[name].is_ours else {})
    task = bar.add_task(name, total=(1 + args.repeats) * len(cases))
    runs: dict[str, list[dict[str, float]]] = {label: [] for label in cases}
    with serving(name, options, args.output / "overhead.log") as (url, process):
        load = StreamLoad(url, options["model"])
        # The cases take turns, so that a slow period of the machine affects them all equally.
        for _ in range(1 + args.repeats):
            for label, case in cases.items():
                runs[label].append(_run_case(load, case, process))
                bar.advance(task)
        memory = _follow_memory(load, process, args.memory_requests) if name == "thinkserve" else []
    # The first round only warms up.
    return {"cases": {label: medians(runs[label][1:]) for label in cases}, "memory": memory}


def _run_case(load: StreamLoad, case: Case, process: Started) -> dict[str, float]:
    before = {part: process.cpu_seconds(title) for part, title in _PROCESS_TITLES.items()}
    figures = asdict(load.run(*case))
    for part, title in _PROCESS_TITLES.items():
        spent_s = process.cpu_seconds(title) - before[part]
        figures[f"{part}_us_per_token"] = 1e6 * spent_s / (case.requests * case.tokens)
    return figures


def _follow_memory(load: StreamLoad, process: Started, requests: int) -> list[dict[str, float]]:
    batch = -(-requests // _MEMORY_SAMPLES)
    samples = [{"requests": 0, "mb": process.memory_bytes() / 1e6}]
    for sample in range(1, _MEMORY_SAMPLES + 1):
        load.run(streams=32, requests=batch, tokens=4)
        samples.append({"requests": sample * batch, "mb": process.memory_bytes() / 1e6})
    return samples


def _names(text: str) -> list[str]:
    names = list(dict.fromkeys(text.split(",")))
    if unknown := [name for name in names if name not in CONTENDERS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(CONTENDERS)}")
    return names
