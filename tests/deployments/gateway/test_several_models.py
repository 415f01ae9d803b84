"""One Gateway for several models: routing by name, and what a redeploy leaves alone."""

import asyncio
import hashlib
from contextlib import asynccontextmanager

import pytest
import yaml

from cluster.messages import AdminReply, ResourceAddress
from deployments.gateway import model_keeper
from tests.cluster.stand_ins import eventually
from tests.deployments.gateway.rig import ADMIN_KEY
from tests.deployments.gateway.several import several_models
from thinkserve import cli

HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 2},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": HI, "max_tokens": 2},
    "/invocations": {"prompt": "Hi", "max_tokens": 2},
}
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
BIG, SMALL = {"max_model_len": 512}, {"max_model_len": 64}


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(model_keeper, "_IDLE_POLL_S", 0.01)


@asynccontextmanager
async def big_and_small(**arguments):
    async with several_models(**arguments) as rig:
        rig.deploy(big=BIG, small=SMALL | {"served_model_name": ["small", "alias"]})
        for name in ("big", "small"):
            await rig.start_engine(name)
        yield rig


async def complete(rig, model, max_tokens=2, headers=None):
    body = {"model": model, "prompt": "Hi", "max_tokens": max_tokens}
    return await rig.http.post("/v1/completions", json=body, headers=headers)


async def held_completion(rig, model):
    engine = rig.engines[model]
    engine.running.clear()
    reply = asyncio.create_task(complete(rig, model, 20))
    await eventually(lambda: engine.active)
    return engine, reply


async def states(rig, headers=None):
    listing = (await rig.http.get("/v1/models", headers=headers)).json()
    return {card["id"]: card["state"] for card in listing["data"]}


async def test_the_name_in_a_request_chooses_its_model_on_every_route():
    async with big_and_small() as rig:
        for path, body in BODIES.items():
            for name, model in (("big", "big"), ("small", "small"), ("alias", "small")):
                before = len(rig.engines[model].requests)
                response = await rig.http.post(path, json=body | {"model": name})
                assert response.status_code == 200, (path, response.text)
                assert len(rig.engines[model].requests) == before + 1
            unknown = await rig.http.post(path, json=body | {"model": "other"})
            assert unknown.status_code == 404 and "`other` does not exist" in unknown.text
        tokenized = await rig.http.post("/tokenize", json={"model": "small", "prompt": "Hi"})
        assert tokenized.json()["max_model_len"] == 64
        assert (await complete(rig, None)).json()["model"] == "big"
        assert await states(rig) == {"big": "ready", "small": "ready", "alias": "ready"}


async def test_odd_bodies_reach_the_model_that_vllm_would_read_in_them():
    bodies = [
        b'\xef\xbb\xbf{"model": "small", "prompt": "Hi", "max_tokens": 1}',
        b'{"model": "big", "prompt": "Hi", "max_tokens": 1, "model": "small"}',
        b'{"mod\\u0065l": "small", "prompt": "Hi", "max_tokens": 1, "x": NaN}',
    ]
    async with big_and_small() as rig:

        async def post(body):
            json_type = {"content-type": "application/json"}
            return await rig.http.post("/v1/completions", content=body, headers=json_type)

        for body in bodies:
            assert (await post(body)).json().get("model") == "small", body
        for body in (b"{", b"[]", b"", b"\xff"):
            assert (await post(body)).status_code == 400, body
        for name in (b'["small"]', b'"\\ud800"'):
            assert (await post(b'{"model": %b, "prompt": "Hi"}' % name)).status_code == 404


async def test_routes_and_middleware_of_the_server_work_before_any_model_does():
    async with several_models(enable_request_id_headers=True, allowed_origins=["*"]) as rig:
        rig.deploy(big=BIG)
        assert (await rig.http.get("/version")).status_code == 200
        assert (await rig.http.get("/nothing")).status_code == 404
        assert (await rig.http.get("/health")).status_code == 503
        await rig.start_engine("big")
        headers = (await complete(rig, "big", headers={"Origin": "http://a"})).headers
        for once in ("access-control-allow-origin", "x-request-id"):
            assert len(headers.get_list(once)) == 1


async def test_a_model_that_is_down_says_so_and_leaves_the_others_healthy():
    async with several_models() as rig:
        rig.deploy(big=BIG, small=SMALL, broken={"chat_template": "/no/such/file.jinja"})
        for name in ("small", "broken"):
            await rig.start_engine(name)
        assert await states(rig) == {"big": "loading", "small": "ready", "broken": "failed"}
        for name, why in (("big", "is loading"), ("broken", "failed to start")):
            for response in await complete(rig, name), await rig.http.get(f"/health?model={name}"):
                assert response.status_code == 503
                assert f"`{name}` {why}" in response.json()["error"]["message"]
        assert (await complete(rig, "small")).status_code == 200
        assert (await rig.http.get("/health")).status_code == 200
        await rig.kill_engine("small")
        assert (await rig.http.get("/health")).status_code == 503


async def test_a_model_that_fills_its_room_leaves_the_others_theirs():
    async with big_and_small(settings={"gateway": {"max_requests": 1}}) as rig:
        engine, reply = await held_completion(rig, "big")
        assert (await complete(rig, "big")).status_code == 503
        assert (await complete(rig, "small")).status_code == 200
        engine.running.set()
        await reply


async def test_a_redeploy_cuts_no_stream_and_closes_a_removed_model_after_its_last():
    async with big_and_small() as rig:
        held = [await held_completion(rig, name) for name in ("big", "small")]
        rig.deploy(big=BIG, third=SMALL)
        await rig.start_engine("third")
        assert await states(rig) == {"big": "ready", "third": "ready"}
        assert (await complete(rig, "small")).status_code == 404
        assert not rig.disconnected
        for engine, reply in held:
            engine.running.set()
            assert (await reply).json()["usage"]["completion_tokens"] == 20
        await eventually(lambda: rig.disconnected == ["small"])


async def test_a_request_with_no_model_wakes_none_while_another_never_sleeps():
    async with several_models() as rig:
        rig.deploy(chat={"sleeps": 0}, reasoning={})  # KubeRay sorts the names.
        await rig.start_engine("reasoning")
        assert (await complete(rig, None)).json()["model"] == "reasoning"
        assert not any(rig.needed["chat"])


async def test_a_changed_model_serves_as_it_was_until_its_new_engine_is_up():
    async with big_and_small() as rig:
        old = rig.engines["big"]
        rig.deploy(big={"max_model_len": 256})
        assert (await complete(rig, "big")).status_code == 200
        new = await rig.start_engine("big")
        assert (await complete(rig, "big")).status_code == 200
        assert (len(old.requests), len(new.requests)) == (1, 1)
        await eventually(lambda: sorted(rig.disconnected) == ["big", "small"])


async def test_a_tenant_sees_only_its_models_and_its_usage_spans_them(tmp_path):
    def entry(key, **settings):
        return {"key_sha256": [hashlib.sha256(key.encode()).hexdigest()], **settings}

    tenants = {"chat": entry("c", models=["small"]), "search": entry("s", max_requests=1)}
    (path := tmp_path / "tenants.yaml").write_text(yaml.safe_dump(tenants))
    chat, search = ({"Authorization": f"Bearer {key}"} for key in "cs")
    async with big_and_small(settings={"gateway": {"tenants_file": str(path)}}) as rig:
        assert await states(rig, chat) == {"small": "ready"}
        hidden, unknown = [await complete(rig, name, headers=chat) for name in ("big", "bog")]
        assert (hidden.status_code, hidden.text) == (404, unknown.text.replace("bog", "big"))
        assert (await complete(rig, None, headers=chat)).json()["model"] == "small"

        rig.engines["big"].running.clear()
        held = asyncio.create_task(complete(rig, "big", 3, search))
        await eventually(lambda: rig.engines["big"].active)
        assert (await complete(rig, "small", 4, search)).status_code == 429
        rig.engines["big"].running.set()
        await held
        await complete(rig, "small", 4, search)
        await eventually(lambda: rig.parts.tenancy.accounts["search"].usage.completion_tokens == 7)


async def test_admin_routes_take_the_model_from_the_query():
    asked = []

    class Method:
        async def remote(self, address):
            asked.append(address)
            return AdminReply(200, {"version": 1})

    async with big_and_small(controller=type("Handle", (), {"read": Method()})) as rig:

        async def get(query):
            return await rig.http.get(f"/admin/scheduler{query}", headers=ADMIN)

        assert (await get("?model=alias")).status_code == 200
        assert asked == [ResourceAddress("scheduler", model="small")]
        for query, status in (("", 422), ("?model=other", 404)):
            response = await get(query)
            assert response.status_code == status and "big, small" in response.text


async def test_series_carry_the_models_name():
    async with big_and_small() as rig:
        lines = (await rig.http.get("/metrics")).text.splitlines()
        for series in ("thinkserve_engine_up", "thinkserve_adaptive_config_version"):
            samples = [line for line in lines if line.startswith(series + "{")]
            assert ['model_name="big"' in line for line in samples] == [True, False]
            assert 'model_name="small"' in samples[1]
        assert len([line for line in lines if line.startswith("# TYPE")]) == len(
            {line for line in lines if line.startswith("# TYPE")}
        )
        of_one = (await rig.http.get("/metrics?model=alias")).text
        assert 'model_name="small"' in of_one and 'model_name="big"' not in of_one


async def test_commands_name_their_model(capsys, monkeypatch):
    asked = []

    class Method:
        async def remote(self, address):
            asked.append(address)
            return AdminReply(200, {"version": 1, "dropped": [], "replicas": [{"version": 1}]})

    monkeypatch.setenv("THINKSERVE_ADMIN_KEY", ADMIN_KEY)
    async with big_and_small(controller=type("Handle", (), {"read": Method()})) as rig:
        get = ["scheduler", "get", "--json", "--url", str(rig.http.base_url)]
        assert await asyncio.to_thread(cli.main, [*get, "--model=small", "--role=prefill"]) == 0
        assert asked == [ResourceAddress("scheduler", "prefill", "small")]
        assert await asyncio.to_thread(cli.main, get) == 2
        assert "big, small. Name one with ?model= or --model" in capsys.readouterr().err
