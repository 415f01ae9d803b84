"""Each route of `vllm serve` is served, or refused with the reason."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount
from vllm import plugins
from vllm.entrypoints.launchers.app import build_app

from deployments.gateway.http.body import off_loop
from deployments.gateway.http.mounting import under_root_path
from deployments.gateway.http.routes import ROUTES, Kind, route_for
from deployments.settings import vllm_options
from tests.deployments.gateway.rig import ADMIN_KEY, LetterEngine, gateway
from tests.support.models import tiny_dense

HI = {"prompt": "Hi", "max_tokens": 2}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
NEEDS_A_PACKAGE = {"/cohere/v2/chat"}


@pytest.fixture
def dev_mode(monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")


def vllms_paths(**options):
    model = SimpleNamespace(enable_sleep_mode=True, get_pooling_task=lambda _: None)
    app = build_app(vllm_options.parse({"model": tiny_dense(), **options}), ("generate",), model)
    return {"/static/{path:path}" if _is_static(r) else r.path for r in app.routes}


def _is_static(route):
    return isinstance(route, Mount) and route.path == "/static"


def test_the_table_has_exactly_the_routes_that_vllm_can_offer(dev_mode, tmp_path):
    everything = {
        "enable_tokenizer_info_endpoint": True,
        "enable_offline_docs": True,
        "tokens_only": True,
        "profiler_config": {"profiler": "torch", "torch_profiler_dir": str(tmp_path)},
    }
    offered = vllms_paths() | vllms_paths(**everything) | NEEDS_A_PACKAGE
    assert {route.path for route in ROUTES if not route.path.startswith("/admin")} == offered


async def test_every_route_that_works_needs_the_key_and_obeys_the_size_limit():
    settings = {"gateway": {"max_body_bytes": 1024}}
    async with gateway(settings, api_key="key", enable_scale_out=True) as rig:
        for route in (each for each in ROUTES if each.kind is Kind.WORK):
            assert (await rig.http.post(route.path, json={})).status_code == 401, route.path
            large = {"json": {"a": "a" * 1024}, "headers": {"Authorization": "Bearer key"}}
            assert (await rig.http.post(route.path, **large)).status_code == 413, route.path
        for path in ("/health", "/ping", "/version", "/load", "/openapi.json", "/docs", "/metrics"):
            assert (await rig.http.get(path)).status_code == 200, path


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/invocations", HI),
        ("/invocations", CHAT),
        ("/v1/chat/completions/batch", CHAT | {"messages": [CHAT["messages"]]}),
        ("/v1/messages", CHAT | {"model": "tiny", "stream": True}),
        ("/generative_scoring", {"query": "a", "items": ["b"], "label_token_ids": [7]}),
        ("/inference/v1/generate", {"token_ids": [7], "sampling_params": {"max_tokens": 2}}),
    ],
)
async def test_every_route_that_generates_is_refused_when_the_gateway_is_full(path, body, caplog):
    options = {"served_model_name": "tiny", "enable_scale_out": True}
    async with gateway({"gateway": {"max_requests": 1}}, **options) as rig:
        rig.engines[0].running.clear()
        async with rig.http.stream("POST", "/v1/completions", json=HI | {"stream": True}):
            refusal = await rig.http.post(path, json=body)
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
    assert not [record for record in caplog.records if record.exc_info]


async def test_a_bad_invocation_costs_one_error_and_not_one_for_each_message():
    async with gateway() as rig:
        bad = {"messages": [{"role": "user", "content": 5}] * 3000}
        replies = [
            await rig.http.post(p, json=bad) for p in ("/invocations", "/v1/chat/completions")
        ]
    assert [reply.status_code for reply in replies] == [400, 400]
    assert "'messages', 1," not in replies[0].text
    assert replies[0].json()["error"]["param"] == replies[1].json()["error"]["param"]


async def test_a_route_that_cannot_be_right_says_why_only_where_vllm_has_it(monkeypatch):
    async with gateway() as rig:
        assert (await rig.http.post("/sleep")).status_code == 404
        assert "cluster.max_groups" in (await rig.http.post("/scale_elastic_ep")).text
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    async with gateway() as rig:
        for path in ("/sleep", "/collective_rpc", "/update_weights"):
            reply = await rig.http.post(path, json={})
            assert reply.status_code == 501
            assert route_for(path).refusal in reply.json()["error"]["message"]


async def test_a_plugins_route_is_served_behind_the_key(monkeypatch):
    class Plugin:
        def attach_router(self, app):
            app.get("/plugged")(lambda: "in")

        async def init_state(self, *_):
            pass

    monkeypatch.setattr(plugins, "load_endpoint_plugins", lambda _: [Plugin()])
    async with gateway(api_key="key") as rig:
        assert (await rig.http.get("/plugged")).status_code == 401
        assert (await rig.http.get("/plugged", headers={"x-api-key": "key"})).json() == "in"
        assert (await rig.http.get("/unplugged")).status_code == 404


async def test_under_a_root_path_each_route_answers_with_it_and_without_and_keeps_its_key():
    async with gateway(root_path="/llm", api_key="key") as rig:
        for root in ("", "/llm"):
            post = {"url": f"{root}/invocations", "json": HI}
            assert (await rig.http.post(**post)).status_code == 401
            assert (await rig.http.post(**post, headers={"x-api-key": "key"})).status_code == 200
            assert (await rig.http.get(f"{root}/health")).status_code == 200
            assert (await rig.http.get(f"{root}/admin/scheduler")).status_code == 401
        assert (await rig.http.get("/openapi.json")).json()["servers"] == [{"url": "/llm"}]
        assert 'handler="/invocations"' in (await rig.http.get("/llm/metrics")).text


async def test_a_root_path_goes_in_front_of_serves_route_prefix():
    async def echo(scope, receive, send):
        await Response(f"{scope['root_path']} {scope['path']}")(scope, receive, send)

    transport = httpx.ASGITransport(under_root_path(echo, "/llm/"), root_path="/app")
    reply = await httpx.AsyncClient(transport=transport).get("http://gateway/app/health")
    assert reply.text == "/llm/app /llm/app/health"


async def stamp(request: Request, call_next):
    response = await call_next(request)
    response.headers["X-Stamp"] = "yes"
    return response


async def test_the_users_middleware_sees_health_and_metrics_as_in_vllm_but_not_admin():
    options = {"middleware": f"{__name__}.stamp", "enable_request_id_headers": True}
    async with gateway(**options) as rig:
        for path in ("/health", "/metrics", "/v1/models"):
            assert {"x-stamp", "x-request-id"} <= set((await rig.http.get(path)).headers)
        assert (await rig.http.post("/v1/completions", json=HI)).headers["x-stamp"]
        admin = await rig.http.get("/admin/none", headers={"Authorization": f"Bearer {ADMIN_KEY}"})
        assert "x-stamp" not in admin.headers


class PrometheusLogin:
    """Turns a cookie into the API key. Its name must not get it mistaken for vLLM's own."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if (b"cookie", b"signed-in") in scope.get("headers", ()):
            scope["headers"].append((b"authorization", b"Bearer key"))
        await self.app(scope, receive, send)


async def test_middleware_comes_before_the_key_check_and_sees_our_refusals():
    options = {"middleware": f"{__name__}.PrometheusLogin", "enable_request_id_headers": True}
    options["allowed_origins"] = '["*"]'
    async with gateway({"gateway": {"max_body_bytes": 1024}}, api_key="key", **options) as rig:
        signed_in = {"Cookie": "signed-in", "Origin": "http://app.test"}
        replies = [
            await rig.http.post("/v1/completions", json=body, headers=headers)
            for body, headers in ((HI, {}), (HI, signed_in), ({"a": "a" * 1024}, signed_in))
        ]
    assert [reply.status_code for reply in replies] == [401, 200, 413]
    assert all(reply.headers["x-request-id"] for reply in replies)
    assert replies[2].headers["access-control-allow-origin"] == "*"


async def test_large_bodies_are_refused_while_too_many_wait_and_small_ones_are_not(monkeypatch):
    monkeypatch.setattr(off_loop, "_backlog_bytes", off_loop.MAX_BACKLOG_BYTES)
    async with gateway() as rig:
        large = await rig.http.post("/v1/completions", json=HI | {"a": "a" * 2**19})
        small = await rig.http.post("/v1/completions", json=HI | {"a": "a" * 2**13})
    assert (large.status_code, large.headers["Retry-After"], small.status_code) == (503, "1", 200)


async def test_a_load_balancer_that_asks_for_orca_metrics_is_served():
    async with gateway() as rig:
        asking = {"endpoint-load-metrics-format": "TEXT"}
        reply = await rig.http.post("/v1/completions", json=HI, headers=asking)
    assert (reply.status_code, reply.headers["endpoint-load-metrics"][:4]) == (200, "TEXT")


@pytest.mark.parametrize(("is_tracked", "load"), [(True, 1), (False, 0)])
async def test_load_counts_open_requests_and_none_that_was_refused_or_left(is_tracked, load):
    async def current():
        return (await rig.http.get("/load")).json()["server_load"]

    settings = {"gateway": {"max_requests": 1}}
    async with gateway(settings, enable_server_load_tracking=is_tracked) as rig:
        rig.engines[0].running.clear()
        async with rig.http.stream("POST", "/v1/completions", json=HI | {"stream": True}):
            assert (await rig.http.post("/v1/completions", json=HI)).status_code == 503
            assert await current() == load
        async with asyncio.timeout(30):
            while await current():  # noqa: ASYNC110
                await asyncio.sleep(0.01)


class ProbedEngine(LetterEngine):
    is_broken = False

    async def probe_forward(self):
        await self.running.wait()
        if self.is_broken:
            raise RuntimeError("no forward")


async def test_the_forward_probe_passes_while_any_group_does():
    async def probe():
        reply = await rig.http.get("/health_generate", params={"timeout_s": 20})
        return reply.status_code, reply.text and reply.json()["reason"]

    async with gateway(engines=2, engine_class=ProbedEngine) as rig:
        rig.engines[0].running.clear()
        assert await probe() == (200, "")
        rig.engines[0].running.set()
        rig.engines[0].is_broken = rig.engines[1].is_broken = True
        assert await probe() == (503, "probe_failed")


async def test_a_request_log_holds_nothing_of_ours_and_gives_no_warning(recwarn, caplog):
    async with gateway(enable_log_requests=True) as rig:
        for path, body in (("/v1/completions", HI), ("/v1/chat/completions", CHAT)):
            assert (await rig.http.post(path, json=body | {"deadline_ms": 9000})).is_success
    assert all(request.deadline for request in rig.engines[0].requests)
    assert not [each for each in recwarn if "serializer" in str(each.message)]
    assert "RequestContext" not in caplog.text


class Shouts:
    def __init__(self, app):
        self._app = app

    async def __call__(self, scope, receive, send):
        def shout(message):
            return send(message | {"body": message.get("body", b"").replace(b'"a', b'"A')})

        await self._app(scope, receive, shout if scope["type"] == "http" else send)


async def test_the_users_middleware_sees_every_chunk_of_a_stream():
    body = {"prompt": [1], "max_tokens": 40, "stream": True}
    async with gateway(middleware=f"{__name__}.Shouts") as rig:
        reply = await rig.http.post("/v1/completions", json=body)
    assert '"text":"A' in reply.text
    assert '"text":"a' not in reply.text
