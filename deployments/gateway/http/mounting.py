"""Make `--root-path` and vLLM's middleware hold for our own routes as they do for vLLM's."""

from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from deployments.gateway.http.routes import Key, route_for
from deployments.patches.route_path import get_route_path


def under_root_path(app: ASGIApp, root_path: str | None) -> ASGIApp:
    """Serve each path both with `root_path` in front and without it, as vLLM does."""
    if not (root := (root_path or "").rstrip("/")):
        return app

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if route_prefix := scope.get("root_path", ""):  # Serve's `route_prefix`.
            scope["path"] = root + route_prefix + get_route_path(scope)
        scope["root_path"] = root + route_prefix
        await app(scope, receive, send)

    return serve


def take_middleware(openai_app: FastAPI) -> list[Middleware]:
    """Take CORS, request ids and `--middleware` out of vLLM's app."""
    layers = openai_app.user_middleware
    taken = [each for each in layers if each.cls is not AuthenticationMiddleware]
    layers[:] = [each for each in layers if each.cls is AuthenticationMiddleware]
    return taken


def behind_vllms_middleware(
    guard: ASGIApp, layers: list[Middleware], openai_app: FastAPI
) -> ASGIApp:
    """As in vLLM, `layers` come before the key check, and see every reply. `/admin` skips them."""
    wrapped = guard
    for middleware in reversed(layers):
        wrapped = middleware.cls(wrapped, *middleware.args, **middleware.kwargs)

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        route = route_for(get_route_path(scope)) if scope["type"] == "http" else None
        scope["app"] = openai_app
        await (guard if route and route.key is Key.ADMIN else wrapped)(scope, receive, send)

    return serve
