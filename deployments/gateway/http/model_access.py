"""Show a tenant that has `models` only those. Any other name is one that does not exist."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from deployments.gateway.http.errors import api_error
from deployments.gateway.tenants.config import Tenant
from deployments.patches import fastapi_route

SAGEMAKERS_HEADERS = ("x-amzn-sagemaker-adapter-alias", "x-amzn-sagemaker-adapter-identifier")
"""On `/invocations`, these name an adapter in place of the body's `model`."""
_LONGEST_NAME = 256


def refusal(request: Request, body: Any, allowed: tuple[str, ...]) -> Response | None:
    """`body` is the validated one, or None if it could not be read as JSON."""
    if body is None:
        return api_error(
            request.scope, 400, "The body must be valid JSON, sent as application/json."
        )
    name = body.get("model") if isinstance(body, dict) else getattr(body, "model", None)
    if not name:
        served = [each.name for each in request.app.state.openai_serving_models.base_model_paths]
        name = next((each for each in served if each in allowed), served[0])
    for each in (name, *filter(None, map(request.headers.get, SAGEMAKERS_HEADERS))):
        if each not in allowed:
            return not_found(request.scope, each)
    return None


def not_found(scope: Scope, name: object) -> Response:
    # JSON can spell half of a surrogate pair, which no reply can hold.
    shown = str(name)[:_LONGEST_NAME].encode(errors="backslashreplace").decode()
    return api_error(scope, 404, f"The model `{shown}` does not exist.", "model")


def filter_the_list(app: FastAPI, tenant_of: Callable[[Request], Tenant]) -> None:
    routes: list[Any] = app.routes
    for route in routes:
        if getattr(route, "path", None) == "/v1/models":
            handle = _filtered(route.get_route_handler(), tenant_of)
            fastapi_route.take_over(route, handle, lambda app: app)


def _filtered(
    list_models: Callable[[Request], Awaitable[Response]], tenant_of: Callable[[Request], Tenant]
) -> Callable[[Request], Awaitable[Response]]:
    async def handle(request: Request) -> Response:
        response = await list_models(request)
        if (allowed := tenant_of(request).settings.models) is None:
            return response
        listing = json.loads(bytes(response.body))
        return JSONResponse(listing | {"data": [m for m in listing["data"] if m["id"] in allowed]})

    return handle
