"""Until a redeploy has replaced the engines, the old ones keep their adapters."""

import pytest


def modules(**paths):
    return {"lora_modules": [f"{name}={path}" for name, path in paths.items()]}


async def test_old_engines_keep_their_adapters_while_lora_modules_change(cluster, write):
    paths = {letter: write(letter, letter) for letter in "abcd"}
    await cluster.deploy(base=modules(replaced=paths["a"], unloaded=paths["a"]))
    rank, gateway = await cluster.start_rank("r0"), await cluster.start_gateway()
    await gateway.load("replaced", paths["b"], load_inplace=True)
    await gateway.unload("unloaded")
    await gateway.load("promoted", paths["c"])

    async def answers():
        await cluster.run_rounds()
        return [await gateway.ask(name) for name in ("replaced", "unloaded", "promoted")]

    await cluster.deploy(base=modules(replaced=paths["d"], promoted=paths["d"]))
    assert await answers() == ["bb", 404, "cc"]
    await cluster.start_controller()
    assert await answers() == ["bb", 404, "cc"]
    await cluster.kill(rank)
    await cluster.start_rank("new")
    assert await answers() == ["dd", 404, "dd"]


@pytest.mark.parametrize("change", [{"revision": "typo"}, {"enable_lora": False}, modules(sql="/")])
async def test_a_rollback_finds_the_adapters_but_for_those_unloaded_since(
    cluster, up, write, change
):
    for name in ("sql", "maths"):
        await up.gateway.load(name, write(name[0], name))
    await cluster.deploy(base=change)
    await cluster.run_rounds()
    assert (await up.gateway.unload("maths")).status_code == 200
    assert [await up.gateway.ask(name) for name in ("sql", "maths")] == ["ss", 404]
    for rank in up.ranks:
        await cluster.kill(rank)
    await cluster.deploy(base={"revision": "another typo"})
    await cluster.run_rounds()
    await cluster.deploy(base={})
    await cluster.start_rank("back")
    assert [await up.gateway.ask(name) for name in ("sql", "maths")] == ["ss", 404]


async def test_a_rollout_that_stops_halfway_can_be_rolled_back(cluster, up, write):
    await up.gateway.load("sql", write("a"))
    await cluster.deploy(base={"revision": "next"})
    await cluster.start_rank("new")
    await cluster.run_rounds()
    assert await up.gateway.ask("sql") == 404
    await cluster.deploy(base={})
    assert (await cluster.start_rank("back")).weights == ["a"]
    assert await (await cluster.start_gateway()).ask("sql") == "aa"


async def test_a_module_that_is_unloaded_during_a_rollout_leaves_the_old_engines(cluster, write):
    await cluster.deploy(base=modules(sql=write("a")))
    await cluster.start_rank("r0")
    gateway = await cluster.start_gateway()
    await cluster.deploy(base=modules(sql=write("b", "next")))
    assert (await gateway.unload("sql")).status_code == 200
    assert await gateway.ask("sql") == 404


async def test_a_changed_model_has_its_adapters_before_the_controller_speaks(cluster, up, write):
    await up.gateway.load("sql", write("a"))
    await cluster.deploy(base=modules(maths=write("m", "maths")))
    assert up.gateway.catalog.wanted["base"].adapters.names == ["maths", "sql"]
