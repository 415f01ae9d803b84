"""Who may load an adapter, under which names, and what the routes answer."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.exceptions import LoRAAdapterNotFoundError

from deployments.controller.adapters import rules
from deployments.settings import vllm_options
from tests.cluster.stand_ins import eventually
from tests.deployments.adapters.rig import ADMIN
from tests.deployments.controller.rig import MemoryStore
from tests.deployments.gateway import rig as one_model
from tests.support.models import tiny_dense
from tests.support.tenants import headers_of, write_tenants

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


def bare_vllm(missing_path):
    async def add_lora(request):
        if request.lora_path == missing_path:
            raise LoRAAdapterNotFoundError(request.lora_name, request.lora_path)

    args = vllm_options.parse({"model": tiny_dense()})
    app = build_app(args, ("generate",), None)
    app.state.args, app.state.server = args, SimpleNamespace()
    engine, base = Mock(add_lora=add_lora), BaseModelPath("base", tiny_dense())
    app.state.openai_serving_models = OpenAIServingModels(engine, [base])
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://vllm")


async def test_each_call_gets_the_reply_that_vllm_alone_gives(up, write, tmp_path):
    path, missing = write("a"), str(tmp_path / "nothing")
    calls = [
        ("POST", LOAD, {"lora_name": "sql", "lora_path": path}),
        ("POST", LOAD, {"lora_name": "sql", "lora_path": path}),
        ("POST", LOAD, {"lora_name": "sql", "lora_path": path, "load_inplace": True}),
        ("POST", LOAD, {"lora_name": "sql", "lora_path": missing, "load_inplace": True}),
        ("POST", LOAD, {"lora_name": "base", "lora_path": path}),
        ("POST", LOAD, {"lora_name": "", "lora_path": path}),
        ("POST", LOAD, {"lora_name": "other"}),
        ("GET", LOAD, None),
        ("POST", UNLOAD, {"lora_name": ""}),
        ("POST", UNLOAD, {"lora_name": "sql"}),
        ("POST", UNLOAD, {"lora_name": "sql"}),
        ("POST", "/adapters", {"name": "maths", "src": path}),
        ("POST", "/adapters", {"name": "maths", "src": path}),
        ("POST", "/adapters", {"name": "maths"}),
        ("DELETE", "/adapters/maths", None),
        ("DELETE", "/adapters/maths", None),
    ]
    statuses = set()
    async with bare_vllm(missing) as vllm:
        for method, route, body in calls:
            ours = await up.gateway.http.request(method, route, json=body, headers=ADMIN)
            theirs = await vllm.request(method, route, json=body)
            assert (ours.status_code, ours.text) == (theirs.status_code, theirs.text), (route, body)
            statuses.add(ours.status_code)
    assert statuses == {200, 400, 404, 405}


async def test_only_the_admin_key_opens_the_routes(cluster, write):
    await cluster.deploy(base={})
    await cluster.start_rank("r0")
    gateway, api_key = await cluster.start_gateway(api_key="key"), {"Authorization": "Bearer key"}
    for headers in ({}, api_key, {"x-api-key": "key"}):
        for path in (LOAD, UNLOAD, "/adapters", "/adapters/sql"):
            reply = await gateway.http.post(path, json={}, headers=headers)
            assert (reply.status_code, "THINKSERVE_ADMIN_KEY" in reply.text) == (401, True)
    assert (await gateway.load("sql", write("a"))).status_code == 200
    assert await gateway.ask("sql", headers=api_key) == "aa"
    assert await gateway.ask("sql", headers=ADMIN) == 401


async def test_without_vllms_switch_the_routes_do_not_exist():
    async with one_model.gateway(api_key="key") as rig:
        for headers in ({}, ADMIN):
            reply = await rig.http.post(LOAD, json={}, headers=headers)
            assert reply.status_code == 404
            assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in reply.text


async def test_a_tenant_sees_and_uses_only_the_adapters_in_its_models(cluster, write, tmp_path):
    write_tenants(file := tmp_path / "tenants.yaml", some={"models": ["sql"]}, all={})
    await cluster.deploy(base={})
    await cluster.start_rank("r0")
    gateway = await cluster.start_gateway({"tenants_file": str(file)})
    for name in ("sql", "maths"):
        await gateway.load(name, write("a"))
    some, everything = {"headers": headers_of("some")}, {"headers": headers_of("all")}
    assert await gateway.names(**some) == ["sql"]
    assert await gateway.names(**everything) == ["base", "sql", "maths"]
    assert [await gateway.ask(name, **some) for name in ("sql", "maths")] == ["aa", 404]
    assert (await gateway.http.post(UNLOAD, json={}, **everything)).status_code == 401


async def test_a_tenants_default_is_never_the_base_of_its_adapter(cluster, write, tmp_path):
    tenants = {"both": {"models": ["sql", "small"]}, "one": {"models": ["sql"]}}
    write_tenants(file := tmp_path / "tenants.yaml", **tenants)
    await cluster.deploy(big={}, small={})
    for name in ("big", "small"):
        await cluster.start_rank(name, model=name)
    gateway = await cluster.start_gateway({"tenants_file": str(file)})
    assert (await gateway.load("sql", write("a"), "big")).status_code == 200
    assert await gateway.ask(None, headers=headers_of("both")) == "zz"
    body = {"prompt": [7]}
    reply = await gateway.http.post("/v1/completions", json=body, headers=headers_of("one"))
    assert (reply.status_code, "big" in reply.text) == (404, False)


async def test_with_tenants_the_admin_key_may_still_name_a_model_by_alias(cluster, write, tmp_path):
    write_tenants(file := tmp_path / "tenants.yaml", all={})
    await cluster.deploy(base={"served_model_name": ["base", "alias"]})
    await cluster.start_rank("r0")
    gateway = await cluster.start_gateway({"tenants_file": str(file)})
    assert (await gateway.load("sql", write("a"), "alias")).status_code == 200


async def test_one_model_confirms_no_name_to_a_caller_with_no_key():
    async with one_model.gateway(served_model_name=["base", "secret"], api_key="key") as rig:
        replies = [await rig.http.get(f"/kv_event_sources?model={n}") for n in ("secret", "other")]
        assert [reply.status_code for reply in replies] == [200, 200]


async def test_names_and_their_number_are_limited(up, write, monkeypatch):
    monkeypatch.setattr(rules, "MAX_ADAPTERS", 1)
    for name, path in (("n" * 129, write("a")), ("a\nb", write("a")), ("sql", "/a\0b")):
        reply = await up.gateway.load(name, path)
        assert (reply.status_code, "printable characters" in reply.text) == (400, True)
    assert (await up.gateway.load("n" * 128, write("a"))).status_code == 200
    assert "at most 1 adapters" in (await up.gateway.load("second", write("a"))).text
    assert (await up.gateway.load("n" * 128, write("b"), load_inplace=True)).status_code == 200


async def test_the_query_chooses_the_base_model_and_no_name_is_used_twice(cluster, write):
    await cluster.deploy(big={}, small={}, plain={"enable_lora": False})
    big, small = [await cluster.start_rank(name, model=name) for name in ("big", "small")]
    gateway, path = await cluster.start_gateway(), write("a")
    assert (await gateway.load("sql", path)).status_code == 422
    assert (await gateway.load("sql", path, "other")).status_code == 404
    assert "engine.enable_lora" in (await gateway.load("sql", path, "plain")).text
    assert "conflicts" in (await gateway.load("big", path, "small")).text

    small.core.answers.clear()
    loading = asyncio.create_task(gateway.load("sql", path, "small"))
    await eventually(lambda: small.core.calls)
    assert "conflicts" in (await gateway.load("sql", path, "big")).text
    assert (await gateway.load("maths", write("b", "other"), "big")).status_code == 200
    small.core.answers.set()
    assert (await loading).status_code == 200

    assert "conflicts" in (await gateway.load("sql", path, "big", load_inplace=True)).text
    assert (await gateway.unload("sql", "big")).status_code == 404
    assert [await gateway.ask(name) for name in ("sql", "maths")] == ["aa", "bb"]
    assert (small.weights, big.weights) == (["a"], ["b"])
    cards = {card["id"]: card for card in (await gateway.http.get("/v1/models")).json()["data"]}
    assert (cards["sql"]["parent"], cards["sql"]["root"]) == ("small", path)


async def test_of_two_calls_for_one_name_one_wins_on_every_rank(cluster, up, write):
    gateways = up.gateway, await cluster.start_gateway()
    calls = (each.load("sql", write(x, x)) for each, x in zip(gateways, "ab", strict=True))
    statuses = [reply.status_code for reply in await asyncio.gather(*calls)]
    assert sorted(statuses) == [200, 400]
    winner = "ab"[statuses.index(200)]
    assert [rank.weights for rank in up.ranks] == [[winner]] * 2
    assert [await each.ask("sql") for each in gateways] == [winner * 2] * 2


async def test_an_adapter_is_known_while_its_models_app_is_built_again(up, write):
    await up.gateway.load("sql", write("a"))
    up.gateway.keeper.restart(up.gateway.catalog.wanted["base"])
    assert await up.gateway.names() == ["base", "sql"]
    await eventually(lambda: up.gateway.catalog.wanted["base"].state == "ready")
    assert await up.gateway.ask("sql") == "aa"


async def test_a_gateway_that_missed_a_models_removal_follows_its_next_load(cluster, up, write):
    await up.gateway.load("sql", write("a"))
    cluster.store = MemoryStore()  # The Controller of a deploy in between dropped the records.
    await cluster.start_controller()
    assert (await up.gateway.load("maths", write("b", "other"))).status_code == 200
    assert await up.gateway.names() == ["base", "maths"]
