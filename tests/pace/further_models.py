"""What each further model costs a Gateway: its memory, and how long other streams are held up.

The Gateway is real, and each model has its own copy of a real tokenizer. Engines are stand-ins.
"""

import argparse
import asyncio
import gc
import shutil
import tempfile
import time
from pathlib import Path

import psutil
import uvloop
from huggingface_hub import snapshot_download
from rich.console import Console

from deployments.replica import starting
from tests.deployments.gateway.rig import pickled_config
from tests.deployments.gateway.several import several_models
from thinkserve.reporting import table

_TICK_S = 0.005
_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
_SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}


async def longest_stall_s(work):
    """The wall time and the CPU time of the event loop's longest stall."""
    task, longest = asyncio.ensure_future(work), (0, 0)
    while not task.done():
        began = time.perf_counter(), time.process_time()
        await asyncio.sleep(_TICK_S)
        longest = max(longest, (time.process_time() - began[1], time.perf_counter() - began[0]))
    await task
    return longest[::-1]


async def add_and_use(rig, models, name, config):
    rig.deploy(**models)
    await rig.start_engine(name, config=config)
    for more in ({}, {"response_format": _SCHEMA}, {"adaptive_compute": {"votes": 2}}):
        response = await rig.http.post("/v1/chat/completions", json=_CHAT | more | {"model": name})
        assert response.status_code == 200, response.text


def megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


async def main(source, count):
    files = snapshot_download(source, allow_patterns=["*.json", "*.jinja", "*.txt"])
    rows, models = table("model", "memory added, MB", "longest stall, s", "its CPU time, s"), {}
    with tempfile.TemporaryDirectory() as folder:
        async with several_models() as rig:
            for name in map(str, range(1, count + 1)):
                path = shutil.copytree(files, Path(folder, name))
                models[name] = {"model": str(path), "max_model_len": 4096}
                config = pickled_config(models[name] | {"served_model_name": [name]})
                before = megabytes()
                stall_s, cpu_s = await longest_stall_s(add_and_use(rig, models, name, config))
                rows.add_row(name, f"{megabytes() - before:.0f}", f"{stall_s:.2f}", f"{cpu_s:.2f}")
    Console().print(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m tests.pace.further_models", description=__doc__
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--models", type=int, default=4)
    args = parser.parse_args()
    with starting():
        pass
    uvloop.run(main(args.model, args.models))
