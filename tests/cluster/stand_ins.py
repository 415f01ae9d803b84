"""Stand-in replicas behind real links, and requests that need no vLLM."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import msgspec

from cluster.reader import Reader
from cluster.stream import Delta, GenerationRequest
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Endpoint


class CoreRequest(msgspec.Struct):
    request_id: str
    prompt_token_ids: list[int]
    sampling_params: Any
    data_parallel_rank: int | None = None
    prompt_embeds: Any = None
    block_hashes: Any = None
    cache_salt: str | None = None
    lora_request: Any = None
    mm_features: Any = None
    priority: int = 0


def request(name="r", prompt=(0,), max_tokens=4, rank=None, params=None, **fields):
    unset = dict.fromkeys(
        [
            "seed",
            "structured_outputs",
            "frequency_penalty",
            "presence_penalty",
            "bad_words",
            "prompt_logprobs",
            "prompt_logprob_token_ids",
            "trace_decode_token_ids",
            "extra_args",
            "skip_reading_prefix_cache",
            "thinking_token_budget",
            "repetition_detection",
        ]
    )
    values = unset | {"max_tokens": max_tokens, "min_tokens": 0, "temperature": 1} | (params or {})
    core = CoreRequest(name, list(prompt), SimpleNamespace(**values), rank)
    return GenerationRequest(core, **fields)


async def deltas_of(source, request):
    async with Reader(source, request) as stream:
        async for delta in stream:
            yield delta


class Scripted:
    """A source that delivers what its generator `deltas` yields."""

    async def generate(self, *args):
        *args, deliver = args
        async with aclosing(self.deltas(*args)) as deltas:
            async for delta in deltas:
                deliver(delta)


@dataclass
class Output:
    new_token_ids: list[int]
    finish_reason: str | None = None

    @property
    def finished(self):
        return self.finish_reason is not None


@dataclass
class CountingEngine(Scripted):
    """Counts on from the prompt's last token, one token for each `step`."""

    name: str
    active: set[str] = field(default_factory=set)
    steps: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(0))

    def step(self, times=1):
        for _ in range(times):
            self.steps.release()

    async def deltas(self, request, pool):
        self.active.add(request.id)
        start, count = request.core.prompt_token_ids[-1], request.core.sampling_params.max_tokens
        try:
            for index in range(1, count + 1):
                await self.steps.acquire()
                output = Output([start + index], "length" if index == count else None)
                yield Delta(output, self.name, 0)
        finally:
            self.active.remove(request.id)


class Replicas:
    """Serves objects as the members of a fleet."""

    def __init__(self):
        self.endpoints, self.members, self._fleets = {}, {}, []

    async def add(self, name, service, group=None, rank=0, group_size=1):
        self.endpoints[name] = endpoint = Endpoint(service)
        await endpoint.start("127.0.0.1")
        self.members[name] = Member(name, endpoint.address, group or name, rank, group_size)
        return service

    def follow(self, model=""):
        self._fleets.append(fleet := Fleet(model))
        fleet.update(self.members.values())
        return fleet

    async def fleet(self, model=""):
        fleet = self.follow(model)
        await fleet.wait_until(fleet.is_complete)
        return fleet

    def reset_links(self, name):
        for link in self.endpoints[name]._links:
            link.abort()

    def kill(self, name, crash=None):
        """The replica goes, and Serve notices. With `crash`, it was its core that died."""
        if crash:
            self.endpoints[name].publish(crash)
        self.endpoints[name].close()
        del self.members[name]
        self.announce()

    def announce(self):
        for fleet in self._fleets:
            fleet.update(self.members.values())

    def close(self):
        for each in (*self._fleets, *self.endpoints.values()):
            each.close()


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
