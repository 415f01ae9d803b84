"""Every replica has a loaded adapter, through failures, restarts and redeploys."""

import asyncio
import shutil

import pytest

from cluster.config import GATEWAY, PREFILL_ENGINE
from deployments.engine import rank_adapters
from tests.cluster.stand_ins import eventually


async def test_every_rank_and_gateway_has_it_when_the_call_returns(cluster, up, write):
    prefill = await cluster.start_rank("p0", kind=PREFILL_ENGINE)
    other = await cluster.start_gateway()
    assert (await up.gateway.load("sql", write("a"))).status_code == 200
    assert [rank.weights for rank in (*up.ranks, prefill)] == [["a"]] * 3
    for gateway in (up.gateway, other, await cluster.start_gateway()):
        assert await gateway.names() == ["base", "sql"]
        assert [await gateway.ask(name) for name in ("sql", "base")] == ["aa", "zz"]
    assert (await other.unload("sql")).status_code == 200
    assert [await each.ask("sql") for each in cluster.gateways] == [404] * 3


async def test_a_failure_on_one_rank_changes_nothing(cluster, up, write):
    await up.gateway.load("sql", write("a"))
    up.ranks[1].core.failure = "LoRA rank 64 is greater than max_lora_rank 16."
    for name in ("sql", "new"):
        reply = await up.gateway.load(name, write("b"), load_inplace=True)
        assert (reply.status_code, "max_lora_rank" in reply.text) == (500, True)
    await cluster.start_controller()
    await cluster.run_rounds()
    assert [await up.gateway.ask(name) for name in ("sql", "new")] == ["aa", 404]
    assert [rank.weights for rank in up.ranks] == [["a"]] * 2
    assert len(list(cluster.folder.glob("node-*/*"))) == 2


async def test_a_rank_that_dies_during_a_load_fails_it(cluster, up, write):
    up.ranks[1].core.answers.clear()
    loading = asyncio.create_task(up.gateway.load("sql", write("a")))
    await eventually(lambda: up.ranks[1].core.calls)
    await cluster.kill(up.ranks[1])
    assert (await loading).status_code == 503
    assert await up.gateway.names() == ["base"]


async def test_a_rank_that_starts_during_a_load_has_it_too(cluster, up, write):
    up.ranks[1].core.answers.clear()
    loading = asyncio.create_task(up.gateway.load("sql", write("a")))
    await eventually(lambda: up.ranks[1].core.calls)
    late = await cluster.start_rank("late")
    up.ranks[1].core.answers.set()
    assert ((await loading).status_code, late.weights) == (200, ["a"])


async def test_ranks_that_see_different_files_at_the_path_refuse_it(up, write, monkeypatch):
    copy, elsewhere = up.ranks[1].files.copy_adapter, {"path": write("b", "stale")}
    monkeypatch.setattr(
        up.ranks[1].files, "copy_adapter", lambda each: copy(each.model_copy(update=elsewhere))
    )
    assert (await up.gateway.load("sql", write("a"))).status_code == 409
    assert await up.gateway.names() == ["base"]


async def test_nobody_hears_of_an_adapter_that_was_not_stored(cluster, up, write):
    cluster.store.is_down = True
    assert (await up.gateway.load("sql", write("a"))).status_code == 503
    await cluster.run_rounds()
    assert (await up.gateway.names(), up.ranks[0].weights) == (["base"], [])


async def test_a_write_that_landed_with_no_answer_is_undone(cluster, up, write, monkeypatch):
    monkeypatch.setattr("deployments.controller.records.STORE_TIMEOUT_S", 0.05)
    cluster.store.answers.clear()
    assert (await up.gateway.load("sql", write("a"))).status_code == 503
    assert any(b"sql" in value for value in cluster.store.values.values())
    cluster.store.answers.set()
    await cluster.run_rounds()
    await cluster.start_controller()
    assert (await cluster.start_rank("r2")).weights == []


async def test_a_silent_gateway_is_reported_keeps_memory_held_and_catches_up(
    cluster, up, write, monkeypatch
):
    await up.gateway.load("old", write("a"))
    silent = await cluster.start_gateway()
    with monkeypatch.context() as patch:
        patch.setattr(silent.catalog, "serve_adapters", None)
        assert (await up.gateway.unload("old")).status_code == 504
        await cluster.run_rounds()
        assert (up.ranks[0].weights, await silent.ask("old")) == (["a"], "aa")
    await cluster.run_rounds()
    assert (up.ranks[0].weights, await silent.ask("old")) == ([], 404)


async def test_a_gateway_that_died_does_not_fail_the_call(cluster, up, write):
    await cluster.start_gateway()
    cluster.replicas[GATEWAY].kill("gateway-1")
    assert (await up.gateway.load("sql", write("a"))).status_code == 200


@pytest.mark.parametrize("kind", ["Engine", PREFILL_ENGINE])
async def test_a_new_rank_gets_it_from_a_new_controller(cluster, up, write, kind):
    await up.gateway.load("sql", write("a"))
    await cluster.start_controller()
    assert (await cluster.start_rank("r2", kind=kind)).weights == ["a"]


async def test_a_rank_that_restarts_on_its_node_needs_no_files(cluster, up, write):
    await up.gateway.load("sql", path := write("a"))
    shutil.rmtree(path)
    await cluster.kill(up.ranks[0])
    assert (await cluster.start_rank("again", node="r0")).weights == ["a"]


@pytest.mark.parametrize("fate", ["gone", "changed"])
async def test_a_rank_without_the_files_serves_the_rest(cluster, up, write, fate, monkeypatch):
    await up.gateway.load("sql", path := write("a"))
    await up.gateway.load("maths", write("m", "other"))
    shutil.rmtree(path) if fate == "gone" else write("b")
    await cluster.kill(up.ranks[0])
    lacking = await cluster.start_rank("r2")
    assert lacking.weights == ["m"]
    assert await asyncio.gather(*(up.gateway.ask("sql") for _ in range(8))) == ["aa"] * 8
    await cluster.kill(up.ranks[1])
    assert [await up.gateway.ask(name) for name in ("sql", "maths", "base")] == [503, "mm", "zz"]

    write("a")
    monkeypatch.setattr(rank_adapters, "RETRY_S", 0)
    await cluster.run_rounds()
    assert (lacking.weights, lacking.adapters.missing) == (["a", "m"], set())


async def test_a_model_with_no_rank_keeps_its_adapters_but_takes_no_new_one(cluster, up, write):
    for name in ("sql", "maths"):
        await up.gateway.load(name, write("a"))
    for rank in up.ranks:
        await cluster.kill(rank)
    gateway = await cluster.start_gateway()
    refusal = await gateway.load("new", write("a"))
    assert (refusal.status_code, "asleep" in refusal.text) == (503, True)
    assert (await gateway.unload("maths")).status_code == 200
    assert await gateway.names() == ["base", "sql"]
    assert gateway.catalog.find("sql").name == "base"
    await cluster.start_rank("woken")
    assert await gateway.ask("sql") == "aa"


@pytest.mark.parametrize("gateway_is_new", [False, True])
async def test_a_request_for_an_adapter_wakes_its_model(cluster, write, gateway_is_new):
    cluster.may_sleep = True
    await cluster.deploy(base={})
    rank, gateway = await cluster.start_rank("r0"), await cluster.start_gateway()
    await gateway.load("sql", write("a"))
    await cluster.kill(rank)
    gateway = await cluster.start_gateway() if gateway_is_new else gateway
    assert gateway.catalog.find("sql").state == "asleep"
    asking = asyncio.create_task(gateway.ask("sql"))
    await cluster.is_needed.wait()
    await cluster.start_rank("woken")
    assert await asking == "aa"


@pytest.mark.parametrize(
    ("change", "names"),
    [
        ({"base": {"max_loras": 2}}, ["base", "sql"]),
        ({"base": {"revision": "next"}}, ["base"]),
        ({"base": {"enable_lora": False}}, ["base"]),
        ({"base": {"max_loras": 2}, "sql": {}}, ["base", "sql"]),
    ],
)
async def test_a_redeploy_keeps_adapters_of_the_same_weights(cluster, up, write, change, names):
    await up.gateway.load("sql", write("a"))
    await cluster.deploy(**change)
    await cluster.run_rounds()
    is_kept = change == {"base": {"max_loras": 2}}
    if "sql" not in change:
        assert await up.gateway.ask("sql") == "aa"  # The old engines serve until they are replaced.
    for rank in up.ranks:
        await cluster.kill(rank)
    assert (await cluster.start_rank("new")).weights == (["a"] if is_kept else [])
    assert await up.gateway.names() == names
    await cluster.run_rounds()
    await cluster.deploy(base={})
    assert await (await cluster.start_gateway()).names() == ["base", "sql"][: 1 + is_kept]


async def test_no_adapter_is_loaded_while_a_redeploy_replaces_the_engines(cluster, up, write):
    await cluster.deploy(base={"revision": "next"})
    await cluster.start_rank("new")
    reply = await up.gateway.load("sql", write("a"))
    assert (reply.status_code, "redeploy" in reply.text) == (503, True)


async def test_a_change_to_a_module_lasts_until_a_redeploy_changes_that_module(cluster, write):
    modules = [f"{name}={write(name[0], name)}" for name in ("sql", "maths")]
    await cluster.deploy(base={"lora_modules": modules})
    rank, gateway = await cluster.start_rank("r0"), await cluster.start_gateway()
    stream = await gateway.begin("sql", [rank])
    assert "already been loaded" in (await gateway.load("sql", write("b", "sql"))).text
    await gateway.load("sql", write("b", "sql"), load_inplace=True)
    await gateway.unload("maths")
    await cluster.start_controller()
    await cluster.run_rounds()
    rank.running.set()
    assert await stream == "ssss"
    for each in (gateway, await cluster.start_gateway()):
        assert [await each.ask(name) for name in ("sql", "maths")] == ["bb", 404]

    await cluster.deploy(base={"lora_modules": [f"sql={write('c', 'third')}", modules[1]]})
    await cluster.kill(rank)
    await cluster.start_rank("r1")
    assert [await gateway.ask(name) for name in ("sql", "maths")] == ["cc", 404]


async def test_an_unreadable_record_leaves_no_adapter_and_a_working_route(cluster, up, write):
    for letter in "ab":
        await up.gateway.load(letter, write(letter))
    cluster.store.values["1/models/base/adapters/1"] = b"?"
    await cluster.start_controller()
    await up.gateway.load("sql", write("c"))
    assert await up.gateway.names() == ["base", "sql"]
