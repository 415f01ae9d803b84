import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from cluster.messages import Demand, RankLoad, RankRoom
from cluster.routing.pool import EnginePool
from cluster.stream import GenerationFailed
from deployments.gateway.dispatch import Dispatcher
from scheduler_plugin.hints import Lane
from scheduler_plugin.shares import Account
from tests.cluster.stand_ins import CountingEngine, Replicas, Scripted, eventually, request


@pytest.fixture
async def engines(replicas):
    """Two groups, a and b, of two ranks."""
    return {
        f"{group}{rank}": await replicas.add(
            f"{group}{rank}", CountingEngine(f"{group}{rank}"), group, rank, group_size=2
        )
        for group in "ab"
        for rank in range(2)
    }


@pytest.fixture
async def pool(replicas, engines):
    return EnginePool(await replicas.fleet())


async def collect(source, asked, into):
    await source.generate(asked, lambda delta: into.extend(delta.output.new_token_ids))


async def start(source, engines, *args, **kwargs):
    """Begin a stream. Returns its task, its tokens so far, and the engine that took it."""
    tokens, asked = [], request(*args, **kwargs)
    task = asyncio.create_task(collect(source, asked, tokens))
    await eventually(lambda: any(asked.id in engine.active for engine in engines.values()))
    return task, tokens, next(engine for engine in engines.values() if asked.id in engine.active)


def run_all(engines):
    for engine in engines.values():
        engine.step(100)


async def test_equal_requests_spread_evenly(pool, engines):
    streams = [await start(pool, engines, f"r{index}") for index in range(12)]
    assert set(Counter(engine.name for *_, engine in streams).values()) == {3}


async def test_a_long_prompt_repels_requests_until_it_is_prefilled(pool, engines):
    _, tokens, busy = await start(pool, engines, "long", prompt=[0] * 5000)
    others = [await start(pool, engines, f"r{index}") for index in range(6)]
    assert busy not in [engine for *_, engine in others]

    busy.step()
    await eventually(lambda: tokens)
    assert pool.route(request()) == busy.name


async def test_load_from_other_pools_counts(replicas, pool):
    for name in ("a0", "a1", "b1"):
        replicas.endpoints[name].publish(RankLoad({"another pool": Demand(1000)}, {}, {}))
    await eventually(lambda: sum(bool(peer.notice) for _, peer in pool.fleet.linked.values()) == 3)
    assert {pool.route(request()) for _ in range(8)} == {"b0"}


async def test_a_request_feels_its_own_tenants_queue_and_not_a_floods(replicas, pool):
    flood, own = Account("flood"), Account("search")
    queues = {name: {flood: 500_000, own: 1000} for name in ("a0", "a1", "b0")}
    for name, queued in (queues | {"b1": {flood: 900_000}}).items():
        demand = {"another pool": Demand(sum(queued.values()))}
        replicas.endpoints[name].publish(RankLoad(demand, {}, queued))
    await eventually(lambda: all(peer.notice for _, peer in pool.fleet.linked.values()))
    assert {pool.route(replace(request(), tenant="search")) for _ in range(8)} == {"b1"}
    assert "b1" not in {pool.route(replace(request(), tenant="flood")) for _ in range(8)}


@pytest.mark.parametrize("by_cache", [False, True])
async def test_a_full_rank_gets_only_what_is_pinned_to_it(replicas, engines, by_cache):
    pool = EnginePool(await replicas.fleet(), by_cache=by_cache)
    for name in engines:
        room = RankRoom(slots=8, capacity=10_000, held=1000 if name == "b1" else 9000)
        others = {"another pool": Demand(50_000 if name == "b1" else 0)}
        replicas.endpoints[name].publish(RankLoad(others, {}, {}, room))
    await eventually(lambda: all(peer.notice for _, peer in pool.fleet.linked.values()))
    prompt = [0] * 2000
    assert {pool.route(request(prompt=prompt)) for _ in range(8)} == {"b1"}
    assert {pool.route(request(prompt=prompt, engine="a0", lane=each)) for each in Lane} == {"a0"}


async def test_a_request_may_name_its_rank(pool):
    assert {pool.route(request(rank=1)) for _ in range(8)} == {"a1", "b1"}


async def test_closing_a_stream_aborts_its_request(pool, engines):
    task, _, engine = await start(pool, engines)
    task.cancel()
    await eventually(lambda: not engine.active)


async def test_a_pool_that_dies_leaves_no_request_running(pool, engines):
    task, *_ = await start(pool, engines)
    pool.fleet.close()
    await eventually(lambda: not any(each.active for each in engines.values()))
    with pytest.raises(GenerationFailed):
        await task


@pytest.mark.parametrize("lost", ["a0", "a1"])
async def test_a_stream_continues_on_the_other_group_with_nothing_lost_or_repeated(
    replicas, pool, engines, lost
):
    task, tokens, engine = await start(pool, engines, prompt=[10], max_tokens=6, engine="a0")
    engine.step(2)
    await eventually(lambda: len(tokens) == 2)
    replicas.endpoints[lost].close()
    engines["b0"].step(4)
    engines["b1"].step(4)
    await task
    assert tokens == [11, 12, 13, 14, 15, 16]


@pytest.mark.parametrize(
    ("params", "cause"),
    [({"seed": 1}, "a seed"), ({"presence_penalty": 1}, "penalty"), ({"bad_words": ["x"]}, "bad_")],
)
async def test_what_cannot_continue_exactly_fails_by_name(replicas, pool, engines, params, cause):
    task, tokens, engine = await start(pool, engines, params=params)
    engine.step()
    await eventually(lambda: tokens)
    replicas.endpoints[engine.name].close()
    with pytest.raises(GenerationFailed, match=cause):
        await task


async def test_a_seeded_request_that_has_delivered_nothing_starts_again(replicas, pool, engines):
    task, tokens, engine = await start(pool, engines, params={"seed": 1})
    replicas.endpoints[engine.name].close()
    run_all(engines)
    await task
    assert tokens == [1, 2, 3, 4]


async def test_with_no_group_left_a_stream_fails(replicas, pool, engines):
    task, *_ = await start(pool, engines)
    for name in ("a0", "b1"):
        replicas.endpoints[name].close()
    with pytest.raises(GenerationFailed):
        await task
    await eventually(lambda: not pool.can_generate)


async def test_a_draining_group_finishes_its_streams_and_probes_but_takes_no_new_work(
    replicas, pool, engines
):
    task, tokens, _ = await start(pool, engines, engine="a0", params={"seed": 1})
    pool.fleet.update([replicas.members["b0"], replicas.members["b1"]])
    assert {pool.route(request()) for _ in range(8)} == {"b0", "b1"}
    assert pool.route(request(engine="a0", lane=Lane.PROBE)) == "a0"
    engines["a0"].step(4)
    await task
    assert tokens == [1, 2, 3, 4]


async def test_a_probe_runs_beside_its_chain_or_not_at_all(pool):
    with pytest.raises(GenerationFailed, match="gone"):
        pool.route(request(engine="gone", lane=Lane.PROBE))


async def test_a_request_goes_on_without_the_loop_when_its_replica_dies(pool, engines):
    class Loop(Scripted):
        def deltas(self, request):
            return inner.deltas(request, "")

    inner, loops = CountingEngine("loop"), Replicas()
    await loops.add("loop", Loop())
    dispatcher = Dispatcher(pool, await loops.fleet())
    task, tokens, _ = await start(dispatcher, {"loop": inner}, adaptive="on")
    inner.step()
    await eventually(lambda: tokens)
    loops.close()
    run_all(engines)
    await task
    assert tokens == [1, 2, 3, 4]


async def test_during_a_redeploy_a_pool_uses_only_the_engines_with_its_own_options(
    replicas, engines
):
    for name in ("b0", "b1"):
        replicas.members[name] = replace(replicas.members[name], config_hash="new")
    pool = EnginePool(await replicas.fleet(), "new")
    assert {pool.route(request()) for _ in range(8)} == {"b0", "b1"}
