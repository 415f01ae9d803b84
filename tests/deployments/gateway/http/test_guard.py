from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from starlette.requests import Request
from starlette.responses import Response

from deployments.gateway.catalog import Catalog
from deployments.gateway.config import GatewaySettings
from deployments.gateway.http.guard import Guard
from deployments.gateway.http.model_router import ModelRouter
from deployments.gateway.http.operator_app import build_operator_app
from deployments.gateway.http.routes import App, Key, route_for

MODEL_ROUTES = [
    *(f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "models")),
    *("/v1/responses/resp_1", "/v1/responses/resp_1/cancel", "/tokenize", "/detokenize"),
]


async def echo(scope, receive, send):
    await Response(await Request(scope, receive).body())(scope, receive, send)


def client(api_keys=("user",), admin_key="admin"):
    app, limits = FastAPI(), GatewaySettings(max_body_bytes=1024)
    app.mount("", echo)
    catalog = Catalog()
    served = SimpleNamespace(served_name="model", api=app, open_requests=0)
    catalog.wanted[""] = SimpleNamespace(app=served)
    guard = Guard(
        ModelRouter(catalog, app, limits),
        echo,
        api_keys=api_keys,
        admin_key=admin_key,
        limits=limits,
    )
    return httpx.AsyncClient(transport=httpx.ASGITransport(guard), base_url="http://gateway")


async def status(path, key=None, **guard):
    headers = {} if key is None else {"Authorization": f"Bearer {key}"}
    return (await client(**guard).post(path, headers=headers)).status_code


@pytest.mark.parametrize("path", MODEL_ROUTES)
async def test_every_route_to_the_model_or_tokenizer_needs_the_api_key(path):
    assert [await status(path, key) for key in (None, "", "admin", "user")] == [401, 401, 401, 200]
    assert await status(path, api_keys=()) == 200


async def test_only_the_admin_key_opens_admin():
    keys = (None, "", "user", "admin")
    assert [await status("/admin/scheduler", key) for key in keys] == [401, 401, 401, 200]


async def test_with_no_admin_key_admin_is_closed():
    assert await status("/admin/scheduler", "", admin_key="") == 401


@pytest.mark.parametrize(("key", "expected"), [("user", 200), ("admin", 401), ("", 401)])
async def test_anthropics_header_carries_the_api_key_but_not_the_admin_key(key, expected):
    headers = {"x-api-key": key}
    assert (await client().post("/v1/messages", headers=headers)).status_code == expected
    assert (await client().post("/admin/scheduler", headers=headers)).status_code == 401


async def test_the_size_limit_holds_without_a_content_length():
    async def chunks(count):
        for _ in range(count):
            yield b"x" * 256

    within = await client(api_keys=()).post("/tokenize", content=chunks(4))
    assert within.content == b"x" * 1024
    over = await client(api_keys=()).post("/tokenize", content=chunks(5))
    assert over.status_code == 413
    assert "gateway.max_body_bytes" in over.json()["error"]["message"]


def test_every_route_of_the_operators_app_is_in_the_table_and_only_status_is_open():
    paths = get_openapi(title="t", version="1", routes=build_operator_app(*[None] * 4).routes)
    routes = {path: route_for(path) for path in paths["paths"]}
    assert "/admin/scheduler" in routes
    assert {route.app for route in routes.values()} == {App.OPERATOR}
    assert {path for path, route in routes.items() if route.key is not Key.ADMIN} == {
        "/health",
        "/ping",
        "/metrics",
        "/load",
        "/kv_event_sources",
    }
