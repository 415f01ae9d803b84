"""An entry of `lora_modules` stands for one set of weights, whatever happens to its files."""

import asyncio
import shutil
from functools import partial
from types import SimpleNamespace

import pytest

from deployments.engine import rank_adapters


@pytest.fixture
async def up(cluster, write):
    """The module `sql` has the weights `a`."""
    await cluster.deploy(base={"lora_modules": [f"sql={(path := write('a'))}"]})
    rank = await cluster.start_rank("r0")
    return SimpleNamespace(path=path, rank=rank, gateway=await cluster.start_gateway())


async def answers(gateway):
    return set(await asyncio.gather(*(gateway.ask("sql") for _ in range(8))))


async def test_a_loaded_adapter_becomes_a_module_while_a_stream_uses_it(cluster, write):
    await cluster.deploy(base={})
    old, gateway = await cluster.start_rank("old"), await cluster.start_gateway()
    await gateway.load("sql", path := write("a"))
    stream = await gateway.begin("sql", [old])
    await cluster.deploy(base={"lora_modules": [f"sql={path}"]})
    await cluster.run_rounds()
    await cluster.start_rank("new")
    old.running.set()
    assert await stream == "aaaa"
    await cluster.kill(old)
    await cluster.run_rounds()
    assert await gateway.ask("sql") == "aa"


@pytest.mark.parametrize("fate", ["gone", "changed"])
async def test_a_new_rank_goes_without_it_until_the_files_are_back(
    cluster, up, write, fate, monkeypatch
):
    shutil.rmtree(up.path) if fate == "gone" else write("b")
    up.rank.core.failure = "No room."
    assert not (await up.gateway.load("sql", up.path, load_inplace=True)).is_success
    await cluster.start_controller()
    lacking = await cluster.start_rank("r1")
    assert await answers(up.gateway) == {"aa"}
    assert await answers(await cluster.start_gateway()) == {"aa"}
    assert lacking.weights == []
    await cluster.kill(up.rank)
    assert [await up.gateway.ask(name) for name in ("sql", "base")] == [503, "zz"]

    write("a")
    monkeypatch.setattr(rank_adapters, "RETRY_S", 0)
    await cluster.run_rounds()
    assert (lacking.weights, lacking.adapters.missing) == (["a"], set())


async def test_a_rank_that_restarts_on_its_node_takes_the_copy(cluster, up, write):
    write("b")
    await cluster.kill(up.rank)
    await cluster.start_rank("again", node="r0")
    assert await up.gateway.ask("sql") == "aa"


async def test_of_two_ranks_that_start_together_only_the_first_serves_its_files(cluster, write):
    await cluster.deploy(base={"lora_modules": [f"sql={write('a')}"]})

    async def overtake():
        write("b")
        await cluster.start_rank("first")

    await cluster.start_rank("second", before_joining=overtake)
    assert await answers(await cluster.start_gateway()) == {"bb"}


async def test_a_module_that_no_rank_has_loaded_stops_the_start(cluster, tmp_path):
    await cluster.deploy(base={"lora_modules": [f"sql={tmp_path / 'typo'}"]})
    with pytest.raises(RuntimeError, match="typo"):
        await cluster.start_rank("r0")


async def test_each_redeploy_that_replaces_the_engines_reads_the_files_again(cluster, up, write):
    rank, deploy = up.rank, partial(dict, lora_modules=[f"sql={up.path}"])
    for letter, options in ("b", deploy(max_loras=2)), ("c", deploy()):
        write(letter)
        await cluster.deploy(base=options)
        await cluster.kill(rank)
        rank = await cluster.start_rank(letter)
        await cluster.run_rounds()
        assert await up.gateway.ask("sql") == letter * 2


async def test_a_stream_on_an_unloaded_module_moves_to_a_later_rank(cluster, up):
    stream = await up.gateway.begin("sql", [up.rank])
    await up.gateway.unload("sql")
    assert (await cluster.start_rank("later")).weights == []
    await cluster.kill(up.rank)
    assert await stream == "aaaa"
