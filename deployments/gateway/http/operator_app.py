"""The operator's routes: health, metrics and load, tenants, live resources and the prefix cache."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from vllm.config import KVEventsConfig

from cluster.config import NO_PREFILL_GROUPS
from cluster.routing.pool import NO_ENGINE
from cluster.services import EngineService
from cluster.transport.handle import Handle
from deployments.controller.resources import RESOURCES
from deployments.gateway.catalog import Catalog, Model
from deployments.gateway.http.admin_model import model_in
from deployments.gateway.http.errors import error_response
from deployments.gateway.http.health import health_of
from deployments.gateway.http.live_resources import resource_router, role_in
from deployments.gateway.http.reporting import tenants
from deployments.gateway.http.reporting.page import exposition
from deployments.gateway.http.reporting.peers import Peers
from deployments.gateway.spec import ModelSpec
from deployments.gateway.tenants.tenancy import Tenancy

_SCRAPE_TIMEOUT_S = 5
_LOAD_TIMEOUT_S = 1
_NOT_FOR_SEVERAL_GROUPS = (
    "thinkserve does not serve /kv_event_sources for several groups: each numbers its ranks from "
    "0, so their events cannot be told apart. Run one application for each group."
)


def build_operator_app(
    catalog: Catalog,
    controller: Any,
    gateways: Peers,
    tenancy: Tenancy | None = None,
) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health(request: Request) -> Response:
        return health_of(request.scope, catalog)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        models, only = list(catalog), None
        if "model" in request.query_params and not catalog.only:
            if isinstance(named := model_in(request, catalog), Response):
                return named
            models, only = [named], named.name
        for each in catalog.apps():
            each.usage.flush()
        calls = (m.ranks.call(EngineService.metrics, timeout_s=_SCRAPE_TIMEOUT_S) for m in models)
        by_model, by_gateway, by_tenant = await asyncio.gather(
            asyncio.gather(*calls),
            gateways.metrics(_SCRAPE_TIMEOUT_S),
            tenants.usage_series(tenancy),
        )
        by_rank = {member: reply for replies in by_model for member, reply in replies.items()}
        page = await asyncio.to_thread(exposition, by_rank, by_gateway, by_tenant, only)
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    @app.get("/load")
    async def load(request: Request) -> dict[str, int]:
        is_tracked = request.app.state.enable_server_load_tracking
        return {"server_load": await gateways.open_requests(_LOAD_TIMEOUT_S) if is_tracked else 0}

    @app.get("/kv_event_sources")
    async def kv_event_sources(request: Request) -> Any:
        if isinstance(role := role_in(request), Response):
            return role
        if isinstance(model := model_in(request, catalog), Response):
            return model
        ranks = model.ranks
        if (fleet := ranks.prefill if role == "prefill" else ranks.decode.fleet) is None:
            return error_response(404, NO_PREFILL_GROUPS, "role")
        replies = await fleet.call_all(EngineService.kv_event_source, timeout_s=_SCRAPE_TIMEOUT_S)
        sources = {m: each for m, each in replies.items() if isinstance(each, KVEventsConfig)}
        if len({member.group for member in sources}) > 1:
            return error_response(501, _NOT_FOR_SEVERAL_GROUPS)
        return {member.rank: source for member, source in sources.items()}

    @app.post("/admin/prefix-cache/reset")
    async def reset_prefix_cache(request: Request) -> Response:
        if isinstance(model := model_in(request, catalog), Response):
            return model
        timeout_s = model.spec.ack_timeout_s
        replies = await model.ranks.call(EngineService.reset_prefix_cache, timeout_s=timeout_s)
        rows = [
            {"id": member.id, "group": member.group, "rank": member.rank, "reset": reply is True}
            | member.role_field
            for member, reply in replies.items()
        ]
        if not rows and model.state != "asleep":
            return error_response(503, NO_ENGINE)
        # vLLM refuses while running requests hold blocks.
        return JSONResponse({"replicas": rows}, 200 if all(row["reset"] for row in rows) else 409)

    @app.get("/admin/models")
    async def read_models() -> dict[str, Any]:
        return {"models": {model.served_names[0]: _state_of(catalog, model) for model in catalog}}

    @app.get("/admin/tenants")
    async def read_tenants() -> Response:
        return await tenants.admin_reply(tenancy)

    def spec_in(request: Request) -> ModelSpec | Response:
        return model if isinstance(model := model_in(request, catalog), Response) else model.spec

    for each in RESOURCES:
        router = resource_router(each.name, each.change_body, Handle(controller), spec_in)
        app.include_router(router)
    return app


def _state_of(catalog: Catalog, model: Model) -> dict[str, Any]:
    """While a model serves as it was before a redeploy, the cause is that of the new one."""
    latest = catalog.wanted[model.name]
    cause = latest.failure or (latest.engines.failure if latest.state == "failed" else "")
    return {"state": model.state, "cause": cause or None}
