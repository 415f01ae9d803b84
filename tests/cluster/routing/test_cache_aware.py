"""Routing by prefix, through real pools and links."""

import asyncio
import random
import subprocess
import sys
from collections import Counter
from contextlib import aclosing, closing
from types import SimpleNamespace

import pytest

from cluster.routing.pool import EnginePool
from cluster.routing.prefixes import MAX_KEYS, PrefixIndex, keys_of
from deployments.engine.cached_prefixes import CachedPrefixes
from deployments.gateway.dispatch import Dispatcher
from tests.cluster.stand_ins import CountingEngine, Replicas, eventually, request


def text(seed, tokens):
    return random.Random(seed).choices(range(50_000), k=tokens)


class CachingEngine(CountingEngine):
    def __init__(self, name):
        super().__init__(name)
        self.prefixes = CachedPrefixes(100_000)
        self.cached_prefixes = self.prefixes.follow

    async def deltas(self, request, pool):
        if request.keys:
            self.prefixes.add(request.keys)
        async with aclosing(super().deltas(request, pool)) as deltas:
            async for delta in deltas:
                yield delta


class OnOneRank:
    """A loop replica whose share of the requests shows on its rank."""

    def __init__(self, engine):
        self.generate = lambda request, deliver: CountingEngine.generate(
            engine, request, "", deliver
        )


class Cluster:
    """Four ranks, whose requests run until `finish`."""

    def __init__(self, replicas):
        self.replicas, self.engines, self._streams = replicas, {}, []

    async def pool(self):
        pool = EnginePool(await self.replicas.fleet(), by_cache=True)
        await eventually(lambda: len(pool._caches._indexes) == len(self.replicas.members))
        return pool

    async def send(self, pool, prompt, **core):
        """The rank that takes `prompt`."""
        asked = request(f"r{len(self._streams)}", prompt)
        for name, value in core.items():
            setattr(asked.core, name, value)
        self._streams.append(asyncio.ensure_future(pool.generate(asked, print)))
        await eventually(lambda: any(asked.id in each.active for each in self.engines.values()))
        return next(name for name, each in self.engines.items() if asked.id in each.active)

    async def dispatch(self, dispatcher, prompts, choice_group=None):
        """How many each rank takes of a burst."""
        for n, prompt in enumerate(prompts):
            asked = request(f"r{n}", prompt, adaptive="on", choice_group=choice_group)
            self._streams.append(asyncio.ensure_future(dispatcher.generate(asked, print)))
        ranks = self.engines.values()
        await eventually(lambda: sum(len(each.active) for each in ranks) == len(prompts))
        taken = [len(each.active) for each in ranks if each.active]
        await self.finish()
        return taken

    async def finish(self):
        for stream in self._streams:
            stream.cancel()
        await eventually(lambda: not any(each.active for each in self.engines.values()))


def cached_on(pool, rank, prompt):
    return pool._caches.match(rank, pool._caches.with_keys(request(prompt=prompt))).tokens


@pytest.fixture(params=[1, 2], ids=["dense groups", "an MoE's ranks"])
async def cluster(replicas, request):
    cluster, size = Cluster(replicas), request.param
    for n, name in enumerate("abcd"):
        engine = CachingEngine(name)
        cluster.engines[name] = await replicas.add(name, engine, str(n // size), n % size, size)
    yield cluster
    await cluster.finish()


@pytest.mark.parametrize("tokens", [40, 3000])
async def test_second_turns_find_their_rank_through_a_pool_that_started_later(cluster, tokens):
    chats = [text("system", 30) + text(n, tokens) for n in range(8)]
    first = await cluster.pool()
    homes = [await cluster.send(first, chat) for chat in chats]
    await cluster.finish()
    second = await cluster.pool()
    assert [await cluster.send(second, chat + text("more", 50)) for chat in chats[::-1]] == homes[
        ::-1
    ]
    assert len(set(homes)) > 2


async def test_one_pool_learns_what_another_sends(cluster):
    one, other = await cluster.pool(), await cluster.pool()
    home = await cluster.send(one, text(0, 2048))
    await eventually(lambda: cached_on(other, home, text(0, 2048)) == 2048)


async def test_a_system_prompt_that_everyone_shares_does_not_pile_them_on_one_rank(cluster):
    pool = await cluster.pool()
    await cluster.send(pool, text("system", 2000))
    await cluster.finish()
    ranks = [await cluster.send(pool, text("system", 2000) + text(n, 20)) for n in range(48)]
    assert len(set(ranks)) == 4
    assert max(Counter(ranks).values()) <= 1.5 * 48 / 4


@pytest.mark.parametrize(("tokens", "ranks"), [(8000, 1), (20, 4)])
async def test_choices_share_a_prefill_only_where_that_is_cheaper(cluster, tokens, ranks):
    pool = await cluster.pool()
    assert len({await cluster.send(pool, text(0, tokens)) for _ in range(20)}) == ranks


@pytest.mark.parametrize(("tokens", "ranks"), [(8000, 1), (20, 4)])
async def test_choices_share_a_prefill_through_several_loop_replicas(cluster, tokens, ranks):
    with closing(Replicas()) as loops:
        for turn in range(3):
            pool = await loops.add(f"loop {turn}", await cluster.pool())
            for _ in range(turn):  # Pools at the same turn would break a tie alike.
                pool.route(request())
        dispatcher = Dispatcher(None, await loops.fleet())
        assert len(await cluster.dispatch(dispatcher, [text(0, tokens)] * 20, "one")) == ranks


async def test_separate_requests_and_very_many_choices_spread_over_loop_replicas(cluster):
    with closing(Replicas()) as loops:
        for name in "ab":
            await loops.add(name, OnOneRank(cluster.engines[name]))
        dispatcher = Dispatcher(None, await loops.fleet())
        assert await cluster.dispatch(dispatcher, [text(0, 8000)] * 20) == [10, 10]
        assert max(await cluster.dispatch(dispatcher, [text(0, 8000)] * 200, "one")) < 140


async def test_very_many_choices_of_a_long_prompt_do_not_queue_on_one_rank(cluster):
    pool, prompt = await cluster.pool(), text(0, 16_000)
    assert max(Counter([await cluster.send(pool, prompt) for _ in range(200)]).values()) < 100


@pytest.mark.parametrize(
    "other",
    [
        {"cache_salt": "theirs"},
        {"lora_request": SimpleNamespace(lora_int_id=7)},
        {"mm_features": [SimpleNamespace(identifier="a cat")]},
    ],
)
async def test_another_salt_adapter_or_image_is_another_cache(cluster, other):
    pool = await cluster.pool()
    home = await cluster.send(pool, text(0, 4000))
    elsewhere = await cluster.send(pool, text(0, 4000), **other)
    assert home != elsewhere == await cluster.send(pool, text(0, 4000), **other)


async def test_a_rank_whose_cache_is_reset_or_that_dies_is_forgotten(cluster):
    pool = await cluster.pool()
    reset, dead = [await cluster.send(pool, text(n, 4000)) for n in range(2)]
    await cluster.finish()
    assert cached_on(pool, reset, text(0, 4000)) == cached_on(pool, dead, text(1, 4000)) == 3840
    cluster.engines[reset].prefixes.clear()
    cluster.replicas.kill(dead)
    await eventually(lambda: not cached_on(pool, reset, text(0, 4000)))
    await eventually(lambda: not cached_on(pool, dead, text(1, 4000)))


async def test_a_link_that_is_reset_brings_the_index_back(cluster):
    pool = await cluster.pool()
    home = await cluster.send(pool, text(0, 1024))
    await cluster.finish()
    cluster.replicas.reset_links(home)
    await eventually(lambda: home not in pool.fleet.linked)
    await eventually(lambda: cached_on(pool, home, text(0, 1024)) == 1024)


def test_the_index_forgets_old_prompts_from_their_ends():
    index, old = PrefixIndex(capacity_tokens=3072), keys_of(text(0, 2048), None, None)
    index.add(old)
    index.add(keys_of(text(1, 2048), None, None))
    assert index.match(old).tokens == 1024


def test_the_index_is_bounded_however_large_the_cache():
    index = PrefixIndex(capacity_tokens=10**12)
    for n in range(MAX_KEYS):
        index.add(keys_of([n] * 16, None, None))
    assert len(index._entries) == MAX_KEYS


def test_every_process_makes_the_same_keys():
    call = "keys_of(range(300), 'salt', 'adapter')"
    program = f"from cluster.routing.prefixes import keys_of; print({call})"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == str(keys_of(range(300), "salt", "adapter"))
