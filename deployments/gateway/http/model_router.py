"""Pass each request to the app of the model that it names."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from fastapi import FastAPI
from starlette.datastructures import Headers, QueryParams
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.entrypoints.serve.engine.protocol import ModelCard, ModelPermission

from deployments.gateway.catalog import Catalog, Model, ModelApp
from deployments.gateway.config import GatewaySettings
from deployments.gateway.http import model_access
from deployments.gateway.http.body import off_loop
from deployments.gateway.http.errors import api_error, unavailable
from deployments.gateway.http.first_start import FirstStart, Waiter
from deployments.gateway.http.health import health_of, not_ready
from deployments.gateway.http.intake import METER, TENANT
from deployments.gateway.http.routes import Key, Kind, route_for
from deployments.patches.parser_globals import requested_model
from deployments.patches.route_path import get_route_path
from scheduler_plugin.shares import Account

_COUNT_REASONING = ("/v1/chat/", "/v1/responses", "/v1/messages", "/cohere/", "/invocations")
_LONGEST_BUILD_S = 60
_MAY_STREAM = frozenset(
    """
    /v1/chat/completions /v1/completions /v1/responses /v1/messages /cohere/v2/chat /invocations
    /inference/v1/generate
    """.split()  # noqa: SIM905
)


class _Head(msgspec.Struct):
    """The fields of a body that matter before its model's app has it."""

    model: Any = None
    stream: Any = None
    service_tier: Any = None


_read_head = msgspec.json.Decoder(_Head).decode


class ModelRouter:
    def __init__(self, catalog: Catalog, front: FastAPI, limits: GatewaySettings) -> None:
        """`front` answers the routes that concern no model."""
        self._catalog, self.front = catalog, front
        self._first_starts: defaultdict[str, FirstStart] = defaultdict(lambda: FirstStart(limits))

    async def choose(self, scope: Scope, body: bytes) -> ASGIApp:
        """The app that serves the request, or the response that refuses it."""
        if only := self._catalog.only:
            return _serving(only.app)
        route = route_for(get_route_path(scope))
        if route and route.kind is Kind.HEALTH:
            return self._forward_probe(scope)
        if (route and route.key is Key.NONE) or scope["method"] == "OPTIONS":  # These have no key.
            return self.front
        if route and "{response_id}" in route.path:
            return self.front
        if route and (route.path, scope["method"]) == ("/v1/models", "GET"):
            return await self._listing(scope)
        head = await off_loop.run(len(body), _head_of, body, tenant=scope[TENANT].name)
        name = _name_in(scope, head)
        if not name and route and route.key is Key.PLAIN and len(self._catalog.wanted) > 1:
            return api_error(scope, 422, name_one_of(self._catalog), "model")
        model = self._named(scope, name) if name else self._default(scope)
        if model is None:
            return model_access.not_found(scope, name or "")
        is_work = route is not None and route.kind is Kind.WORK
        if is_work and model.spec.may_sleep and model.app is None and not model.failure:
            return self._before_its_app(scope, model, head, len(body))
        return await self._when_ready(scope, model, is_work)

    def _forward_probe(self, scope: Scope) -> ASGIApp:
        """`/health_generate` asks a model that is up. It wakes none, and keeps none awake."""
        name = QueryParams(scope["query_string"]).get("model")
        asked = list(self._catalog) if name is None else [self._catalog.find_for_anyone(name)]
        model = next((each for each in asked if each and each.state == "ready"), None)
        return _serving(model.app) if model else health_of(scope, self._catalog)

    def _named(self, scope: Scope, name: object) -> Model | None:
        return self._catalog.find(name) if _may_use(scope, name) else None

    def _default(self, scope: Scope) -> Model | None:
        """The first model that the tenant may use, and one that sleeps only if they all do.

        An adapter serves only those who name it.
        """
        may_use = partial(_may_use, scope)
        usable = (each for each in self._catalog if any(map(may_use, each.served_names)))
        return min(usable, key=lambda each: each.spec.may_sleep, default=None)

    def _before_its_app(self, scope: Scope, model: Model, head: _Head | None, size: int) -> ASGIApp:
        """Only a request that could be work may wake a model."""
        if scope["method"] != "POST":
            return not_ready(scope, model)
        if head is None:
            return api_error(scope, 400, "The body must be a JSON object.")
        if why := model.engines.refusal():
            return unavailable(scope, why)
        owner = Account(scope[TENANT].name, head.service_tier == "flex")
        waiter = Waiter(owner, size, head.stream is True and get_route_path(scope) in _MAY_STREAM)
        return partial(
            self._first_starts[model.name].serve, model, waiter, partial(_serve_by, model)
        )

    async def _when_ready(self, scope: Scope, model: Model, is_work: bool) -> ASGIApp:
        """An app tokenizes with no engine, and itself refuses what needs one."""
        if model.app is None and model.can_be_built:
            with suppress(TimeoutError):
                await asyncio.wait_for(model.is_settled.wait(), _LONGEST_BUILD_S)
        if model.state == "ready" or (is_work and model.app):
            return _serving(model.app)
        return not_ready(scope, model)

    async def _listing(self, scope: Scope) -> Response:
        cards = []
        for model in self._catalog:
            for card in await _cards_of(model):
                if _may_use(scope, card.id):
                    cards.append(card.model_dump() | {"state": model.state})
        return JSONResponse({"object": "list", "data": cards})


def name_one_of(catalog: Catalog) -> str:
    names = ", ".join(catalog.wanted)
    return f"This server has several models: {names}. Name one with ?model= or --model."


def _serving(app: ModelApp | None) -> ASGIApp:
    assert app is not None
    return partial(_serve, app)


async def _serve_by(model: Model, scope: Scope, receive: Receive, send: Send) -> None:
    await _serving(model.app)(scope, receive, send)


async def _serve(app: ModelApp, scope: Scope, receive: Receive, send: Send) -> None:
    if (meter := scope.get(METER)) and get_route_path(scope).startswith(_COUNT_REASONING):
        meter.markers = app.markers
    requested_model.set(app.served_name)
    app.open_requests += 1
    try:
        await app.api(scope, receive, send)
    finally:
        app.open_requests -= 1


def _may_use(scope: Scope, name: object) -> bool:
    allowed = scope[TENANT].settings.models
    return allowed is None or name in allowed


def _name_in(scope: Scope, head: _Head | None) -> object:
    """The model's app checks the name again, as it reads the whole body."""
    headers = Headers(scope=scope)
    others = (
        QueryParams(scope["query_string"]).get("model"),
        *map(headers.get, model_access.SAGEMAKERS_HEADERS),
    )
    return (head and head.model) or next(filter(None, others), None)


def _head_of(body: bytes) -> _Head | None:
    """msgspec skips the other fields without building them, but takes less than vLLM's parser."""
    with suppress(msgspec.DecodeError, UnicodeError):
        return _read_head(body)
    with suppress(ValueError, AttributeError):
        return _Head(*map(json.loads(body).get, _Head.__struct_fields__))
    return None


async def _cards_of(model: Model) -> list[ModelCard]:
    if model.app:
        return (await model.app.api.state.openai_serving_models.show_available_models()).data
    permission = [ModelPermission()]
    return [
        *(
            ModelCard(id=n, root=model.args.model, permission=permission)
            for n in model.served_names
        ),
        *(ModelCard(id=n, parent=model.name, permission=permission) for n in model.adapters.names),
    ]
