"""Pass each request to the app of the model that it names."""

import asyncio
import json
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
from deployments.gateway.http import model_access
from deployments.gateway.http.body import off_loop
from deployments.gateway.http.errors import api_error, unavailable
from deployments.gateway.http.intake import METER, TENANT
from deployments.gateway.http.routes import Key, Kind, route_for
from deployments.patches.route_path import get_route_path

_COUNT_REASONING = ("/v1/chat/", "/v1/responses", "/v1/messages", "/cohere/", "/invocations")
_LONGEST_BUILD_S = 60
_WHY_NOT = {"loading": "is loading. Retry the request shortly", "failed": "failed to start"}


class _Named(msgspec.Struct):
    model: Any = None


_read_name = msgspec.json.Decoder(_Named).decode


class ModelRouter:
    def __init__(self, catalog: Catalog, front: FastAPI) -> None:
        """`front` answers the routes that concern no model."""
        self._catalog, self.front = catalog, front

    async def choose(self, scope: Scope, body: bytes) -> ASGIApp:
        """The app that serves the request, or the response that refuses it."""
        if only := self._catalog.only:
            return _serving(only.app)
        route = route_for(get_route_path(scope))
        if route and route.key is Key.NONE and route.kind is not Kind.HEALTH:
            return self.front
        if route and "{response_id}" in route.path:
            return self.front
        if route and (route.path, scope["method"]) == ("/v1/models", "GET"):
            return await self._listing(scope)
        name = await _name_in(scope, body)
        if not name and route and route.key is Key.PLAIN and len(self._catalog.wanted) > 1:
            return api_error(scope, 422, name_one_of(self._catalog), "model")
        model = self._named(scope, name) if name else self._default(scope)
        if model is None:
            return model_access.not_found(scope, name or "")
        return await self._when_ready(scope, model)

    def _named(self, scope: Scope, name: object) -> Model | None:
        return self._catalog.find(name) if _may_use(scope, name) else None

    def _default(self, scope: Scope) -> Model | None:
        """The first model that the tenant may use."""
        allowed = [
            model
            for model in self._catalog
            if any(_may_use(scope, name) for name in model.served_names + model.adapter_names)
        ]
        route = route_for(get_route_path(scope))
        if route and route.kind is Kind.HEALTH:
            allowed.sort(key=lambda model: model.state != "ready")
        return allowed[0] if allowed else None

    async def _when_ready(self, scope: Scope, model: Model) -> ASGIApp:
        if model.app is None and model.ranks.decode.can_generate:  # It is a matter of seconds.
            with suppress(TimeoutError):
                await asyncio.wait_for(model.is_settled.wait(), _LONGEST_BUILD_S)
        if model.state == "ready":
            return _serving(model.app)
        return not_ready(scope, model)

    async def _listing(self, scope: Scope) -> Response:
        cards = []
        for model in self._catalog:
            for card in await _cards_of(model):
                if _may_use(scope, card.id):
                    cards.append(card.model_dump() | {"state": model.state})
        return JSONResponse({"object": "list", "data": cards})


def not_ready(scope: Scope, model: Model) -> Response:
    return unavailable(scope, f"The model `{model.name}` {_WHY_NOT[model.state]}.")


def name_one_of(catalog: Catalog) -> str:
    names = ", ".join(catalog.wanted)
    return f"This server has several models: {names}. Name one with ?model= or --model."


def _serving(app: ModelApp | None) -> ASGIApp:
    assert app is not None
    return partial(_serve, app)


async def _serve(app: ModelApp, scope: Scope, receive: Receive, send: Send) -> None:
    if (meter := scope.get(METER)) and get_route_path(scope).startswith(_COUNT_REASONING):
        meter.markers = app.markers
    app.open_requests += 1
    try:
        await app.api(scope, receive, send)
    finally:
        app.open_requests -= 1


def _may_use(scope: Scope, name: object) -> bool:
    allowed = scope[TENANT].settings.models
    return allowed is None or name in allowed


async def _name_in(scope: Scope, body: bytes) -> object:
    """The model's app checks the name again, as it reads the whole body."""
    name = await off_loop.run(len(body), _name_in_json, body, tenant=scope[TENANT].name)
    headers = Headers(scope=scope)
    others = (
        QueryParams(scope["query_string"]).get("model"),
        *map(headers.get, model_access.SAGEMAKERS_HEADERS),
    )
    return name or next(filter(None, others), None)


def _name_in_json(body: bytes) -> object:
    """msgspec skips the other fields without building them, but takes less than vLLM's parser."""
    with suppress(msgspec.DecodeError, UnicodeError):
        return _read_name(body).model
    with suppress(ValueError, AttributeError):
        return json.loads(body).get("model")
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
        *(ModelCard(id=n, parent=model.name, permission=permission) for n in model.adapter_names),
    ]
