"""A stream keeps the weights that it began with, and the ranks keep them for as long."""

import shutil
from dataclasses import replace

import pytest
from vllm.v1.core.kv_cache_utils import _gen_lora_extra_hash_keys

from cluster.routing.cache_view import CacheView
from deployments.controller.adapters.service import Adapter
from deployments.engine.lora import LiveLoRARequest
from tests.cluster.stand_ins import eventually, request


def resume(ranks):
    for rank in ranks:
        rank.running.set()


@pytest.mark.parametrize("folder", ["files", "another"])
async def test_only_new_requests_get_the_new_weights(cluster, up, write, folder):
    await up.gateway.load("sql", write("a"))
    old = await up.gateway.begin("sql", up.ranks)
    assert (await up.gateway.load("sql", write("b", folder), load_inplace=True)).is_success
    new = await up.gateway.begin("sql", up.ranks)
    await cluster.run_rounds()
    resume(up.ranks)
    assert (await old, await new) == ("aaaa", "bbbb")
    await cluster.run_rounds()
    assert [rank.weights for rank in up.ranks] == [["b"]] * 2

    sent = [request() for _ in range(2)]
    for each, named in zip(sent, (r for rank in up.ranks for r in rank.requests), strict=True):
        each.core.lora_request = named
    assert _gen_lora_extra_hash_keys(sent[0].core) != _gen_lora_extra_hash_keys(sent[1].core)


def test_routing_by_cache_tells_two_versions_of_a_name_apart():
    def keys_of(digest):
        sent = request(prompt=range(300))
        sent.core.lora_request = LiveLoRARequest.of(Adapter(name="a", path="/a", digest=digest))
        return CacheView().with_keys(sent).keys

    assert keys_of("1") == keys_of("1") != keys_of("2")


async def test_loading_the_same_files_again_keeps_the_cache(up, write):
    await up.gateway.load("sql", write("a"))
    assert (await up.gateway.load("sql", write("a", "moved"), load_inplace=True)).is_success
    assert [rank.core.calls for rank in up.ranks] == [1, 1]


async def test_an_unload_frees_the_ranks_only_after_the_last_stream(cluster, up, write):
    await up.gateway.load("sql", path := write("a"))
    stream = await up.gateway.begin("sql", up.ranks)
    assert (await up.gateway.unload("sql")).is_success
    shutil.rmtree(path)
    await cluster.start_controller()
    await cluster.run_rounds()
    assert (await up.gateway.ask("sql"), [r.weights for r in up.ranks]) == (404, [["a"]] * 2)
    resume(up.ranks)
    assert await stream == "aaaa"
    await cluster.run_rounds()
    assert [rank.weights for rank in up.ranks] == [[], []]
    assert not list(cluster.folder.glob("node-*/*"))


async def test_a_stream_from_before_a_redeploy_still_holds_its_adapter(cluster, up, write):
    await up.gateway.load("sql", write("a"))
    stream = await up.gateway.begin("sql", up.ranks)
    up.gateway.keeper.update([replace(cluster.specs["base"], ack_timeout_s=7)])
    await eventually(lambda: not up.gateway.catalog.outgoing)
    assert (await up.gateway.unload("sql")).is_success
    await cluster.run_rounds()
    assert [rank.weights for rank in up.ranks] == [["a"]] * 2, "It may yet move to the other rank."
    resume(up.ranks)
    assert await stream == "aaaa"


@pytest.mark.parametrize("moves_to", ["the other rank", "its restarted rank"])
async def test_a_stream_that_fails_over_keeps_the_old_weights(cluster, up, write, moves_to):
    await up.gateway.load("sql", write("a"))
    stream = await up.gateway.begin("sql", up.ranks)
    await up.gateway.load("sql", write("b"), load_inplace=True)
    await cluster.run_rounds()
    victim, other = sorted(up.ranks, key=lambda rank: not rank.requests)
    if moves_to == "the other rank":
        await cluster.kill(victim)
        resume([other])
    else:
        for rank in (other, victim):
            await cluster.kill(rank)
        await cluster.start_rank("again", node=victim.name)
    assert await stream == "aaaa"


async def test_a_stream_on_an_overwritten_module_fails_sooner_than_change_weights(cluster, write):
    await cluster.deploy(base={"lora_modules": [f"sql={write('a')}"]})
    rank, gateway = await cluster.start_rank("r0"), await cluster.start_gateway()
    stream = await gateway.begin("sql", [rank])
    await gateway.load("sql", write("b"), load_inplace=True)
    await cluster.start_rank("later")
    await cluster.kill(rank)
    assert "b" not in await stream
    assert await gateway.ask("sql") == "bb"


async def test_a_rank_frees_nothing_that_its_own_requests_use(up, write):
    """As an audit's do, which go on after the Gateway has sent the reply."""
    rank = up.ranks[0]
    adapter = await rank.adapters.prepare_adapter(Adapter(name="sql", path=write("a")))
    async with rank.adapters.using(LiveLoRARequest.of(adapter)):
        await rank.adapters.keep_adapters(2, [], only=True)
        assert rank.weights == ["a"]
    await rank.adapters.keep_adapters(1, [], only=True)  # From a Controller that was replaced.
    assert rank.weights == ["a"]
    await rank.adapters.keep_adapters(2, [], only=True)
    assert rank.weights == []
    async with rank.adapters.using(LiveLoRARequest.of(adapter)):  # It was slow to render.
        assert rank.weights == ["a"]
