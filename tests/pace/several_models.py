"""Four models against one model on the same four pretended GPUs, and a redeploy under streams."""

import argparse
import asyncio
import tempfile
import time
from contextlib import contextmanager
from itertools import cycle, pairwise
from pathlib import Path
from statistics import fmean

import aiohttp
import yaml
from rich.console import Console

from deployments.local import ray_tuning
from deployments.local.loopback import stay_on_this_machine
from tests.pace.load import CASES, Case, chat_body, measure, write_traces
from tests.rehearsal.models import R1_7B
from tests.rehearsal.settings import Rehearsal
from tests.support.server import (
    SERVE_RUN,
    START_TIMEOUT_S,
    free_port,
    running,
    server_environment,
    wait_until,
)
from thinkserve.bench.common.intervals import repeated_ratio
from thinkserve.client import openai_api
from thinkserve.reporting import table

NAMES, PAIRS, PASSES, LOAD = "abcd", 4, 2, Case(128, 200, 1000)
CORES = "engine cores"
SHARED = {"model": R1_7B, "adaptive_compute": {"enabled": True}}
ONE = {"groups": len(NAMES), "engine": {"served_model_name": list(NAMES)}}
FOUR = {"models": {name: {} for name in NAMES}}
# b and c stay, a changes, d goes and e comes.
REDEPLOYED = {"models": {"a": {"engine": {"max_model_len": 32_000}}, "b": {}, "c": {}, "e": {}}}


@contextmanager
def serving(args):
    folder, port = Path(tempfile.mkdtemp(prefix="models-")), free_port()
    rehearsal = Rehearsal(gpus=len(NAMES), traces=str(write_traces(folder)), speed=2)
    environment = rehearsal.environment(server_environment(folder))

    def write(args):
        application = {"import_path": "deployments:app", "args": SHARED | args}
        config = {
            "http_options": {"host": "127.0.0.1", "port": port},
            "applications": [application],
        }
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        return folder / "config.yaml"

    with running([*SERVE_RUN, write(args)], port, folder, environment=environment) as server:
        wait_until(lambda: is_up(server, NAMES), START_TIMEOUT_S, period_s=1)
        yield server, lambda args: server.deploy(write(args), environment)


def is_up(server, names):
    cards = server.http.get("/v1/models").json()["data"]
    ready = [card["id"] for card in cards if card.get("state", "ready") == "ready"]
    return ready == list(names) and server.metric("thinkserve_engine_up") == len(names)


def costs_of(server):
    measure(server, CASES["warm-up"], NAMES)
    passes = [measure(server, LOAD, NAMES).us_per_token for _ in range(PASSES)]
    mean = {part: fmean(each[part] for each in passes) for part in passes[0]}
    return {
        "Gateway": mean["Gateway"],
        "AdaptiveCompute": mean["AdaptiveCompute"],
        "all but the cores": mean["all"] - mean["core"],
        CORES: mean["core"],
    }


async def pauses_during(server, redeploy):
    """The longest pause of each stream that ran meanwhile. A failed stream raises."""
    work, pauses = asyncio.create_task(asyncio.to_thread(redeploy)), []

    async def keep_streaming(http, model):
        while not work.done():
            body = chat_body(LOAD, model) | {"adaptive_compute": False}
            async with http.post(openai_api.CHAT, json=body) as response:
                parts = [(time.monotonic(), part) async for part in response.content.iter_any()]
            reply = b"".join(part for _, part in parts)
            assert openai_api.tokens_delivered(reply) == LOAD.chain_tokens, reply[-500:]
            pauses.append(max(later[0] - earlier[0] for earlier, later in pairwise(parts)))

    async with aiohttp.ClientSession(server.url) as http:
        models = zip(range(8), cycle("bc"))
        await asyncio.gather(work, *(keep_streaming(http, model) for _, model in models))
    return pauses


def compare(costs):
    """The cores do the same work on both servers, so their time shows how fast the host ran."""
    columns = "one model", "four models", "ratio", "ratio at equal core time"
    rows = table("part", *columns, title=f"CPU time, µs a token, over {PAIRS} pairs of starts")
    for part in costs[0][0]:
        one, four = ([each[part] for each in server] for server in costs)
        steady_one, steady_four = ([x[part] / x[CORES] for x in server] for server in costs)
        ratios = repeated_ratio(four, one), repeated_ratio(steady_four, steady_one)
        shown = (f"{ratio:.2f} ({low:.2f} to {high:.2f})" for ratio, (low, high) in ratios)
        rows.add_row(part, f"{fmean(one):.0f}", f"{fmean(four):.0f}", *shown)
    Console(width=110).print(rows)


def report_redeploy(server, deploy):
    def redeploy():
        deploy(REDEPLOYED)
        wait_until(lambda: is_up(server, "abce"), START_TIMEOUT_S, period_s=1)

    pauses = asyncio.run(pauses_during(server, redeploy))
    print(f"In a redeploy, none of {len(pauses)} streams failed.", end=" ")
    print(f"{sum(each >= 1 for each in pauses)} paused for 1 s. The longest: {max(pauses):.2f} s.")


def main():
    of_one, of_four = [], []
    for _ in range(PAIRS):
        with serving(ONE) as (server, _):
            of_one.append(costs_of(server))
        with serving(FOUR) as (server, deploy):
            of_four.append(costs_of(server))
            if len(of_four) == PAIRS:
                compare([of_one, of_four])
                report_redeploy(server, deploy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m tests.pace.several_models", description=__doc__
    )
    parser.add_argument(
        "--rays-timers",
        action="store_true",
        help="leave Ray's timers at their defaults, which k8s/ and thinkserve serve slow down",
    )
    if not parser.parse_args().rays_timers:
        ray_tuning.apply()
    stay_on_this_machine()
    main()
