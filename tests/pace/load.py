"""The cases, and a client that is cheap enough to share two cores with the server."""

import asyncio
import json
import time
import uuid
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean

import aiohttp

from tests.rehearsal import script
from thinkserve.bench.common.server_process import Started
from thinkserve.client import openai_api

PARTS = {
    "Gateway": [":Gateway"],
    "AdaptiveCompute": [":AdaptiveCompute"],
    "Engine": ["default:Engine"],
    "core": ["EngineCore"],
    "all": [""],
}
_WAIT_EVERY = 128


@dataclass(frozen=True)
class Case:
    streams: int
    prompt_tokens: int
    chain_tokens: int
    merges: bool = True


CASES = {
    "warm-up": Case(8, 100, 250),
    "chains of 1,000": Case(32, 8000, 1000),
    "chains of 4,000": Case(32, 8000, 4000),
    "chains of 16,000": Case(32, 8000, 16_000),
    "chains of 16,000, unmerged": Case(32, 8000, 16_000, merges=False),
    "512 streams": Case(512, 200, 250),
    "512 streams, unmerged": Case(512, 200, 250, merges=False),
}


@dataclass(frozen=True)
class Found:
    tokens_per_s: float
    probes: float
    us_per_token: dict[str, float]


def _run_of(tokens):
    """It is never sure, so it is probed to its end."""
    waits = range(_WAIT_EVERY, tokens - script.MADE_UP_RUN.answer_tokens, _WAIT_EVERY)
    probes = [script.made_up_probe(position, "41", -0.7) for position in waits]
    changes = {"id": f"chain-{tokens}", "tokens": tokens, "probes": probes}
    return script.MADE_UP_RUN.model_copy(update=changes)


def write_traces(folder):
    lengths = sorted({case.chain_tokens for case in CASES.values()})
    (path := folder / "traces.jsonl").write_text("".join(_run_of(n).as_line() for n in lengths))
    return path


def measure(server, case, models=(None,)):
    processes = Started(int((server.folder / "server.pid").read_text()), start_s=0)
    before, began = processes.cpu_seconds_of(PARTS), time.perf_counter()
    replies = asyncio.run(_send_all(server.url, case, models))
    seconds, after = time.perf_counter() - began, processes.cpu_seconds_of(PARTS)
    tokens = case.streams * case.chain_tokens
    assert sum(map(openai_api.tokens_delivered, replies)) == tokens, replies[0][-500:]
    costs = {part: 1e6 * (after[part] - before[part]) / tokens for part in PARTS}
    return Found(tokens / seconds, fmean(map(_probes_of, replies)), costs)


def chat_body(case, model=None):
    # The rehearsal's tokenizer makes a token of each of these characters.
    text = (uuid.uuid4().hex * case.prompt_tokens)[: case.prompt_tokens]
    question = text + script.prompt_for(_run_of(case.chain_tokens))
    body = {"model": model, "messages": [{"role": "user", "content": question}]}
    return body | openai_api.STREAMED | ({} if case.merges else {"stream_interval": 1})


async def _send_all(url, case, models):
    async def send(model):
        async with http.post(openai_api.CHAT, json=chat_body(case, model)) as response:
            return await response.read()

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=600)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http:
        return await asyncio.gather(*map(send, islice(cycle(models), case.streams)))


def _probes_of(reply):
    line = next(line for line in reversed(reply.split(b"\n")) if b'"adaptive_compute"' in line)
    return json.loads(line.removeprefix(b"data: "))["choices"][0]["adaptive_compute"]["probes"]
