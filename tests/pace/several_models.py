"""Four models against one model on the same four pretended GPUs, and a redeploy under streams."""

import asyncio
import tempfile
import time
from contextlib import contextmanager
from itertools import cycle, pairwise
from pathlib import Path
from statistics import median

import aiohttp
import yaml
from rich.console import Console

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
from thinkserve.client import openai_api
from thinkserve.reporting import table

NAMES, PASSES, LOAD = "abcd", 3, Case(128, 200, 1000)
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
    """For each pass, the CPU time a token of the Gateway, and of all but the engine cores."""
    measure(server, CASES["warm-up"], NAMES)
    passes = [measure(server, LOAD, NAMES).us_per_token for _ in range(PASSES)]
    return [each["Gateway"] for each in passes], [each["all"] - each["core"] for each in passes]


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


def spread(values):
    return f"{median(values):.0f} ({min(values):.0f} to {max(values):.0f})"


def main():
    rows = table("server", "Gateway", "all but the cores", title="CPU time, µs a token")
    with serving(ONE) as (server, _):
        rows.add_row("one model", *map(spread, costs_of(server)))
    with serving(FOUR) as (server, deploy):
        rows.add_row("four models", *map(spread, costs_of(server)))
        Console().print(rows)

        def redeploy():
            deploy(REDEPLOYED)
            wait_until(lambda: is_up(server, "abce"), START_TIMEOUT_S, period_s=1)

        pauses = asyncio.run(pauses_during(server, redeploy))
    print(f"In a redeploy, none of {len(pauses)} streams failed.", end=" ")
    print(f"{sum(each >= 1 for each in pauses)} paused for 1 s. The longest: {max(pauses):.2f} s.")


if __name__ == "__main__":
    stay_on_this_machine()
    main()
