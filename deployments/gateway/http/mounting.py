"""Make `--root-path` and vLLM's middleware hold for our own routes as they do for vLLM's."""

from copy import copy

from fastapi import FastAPI
from starlette._utils import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.gateway.http.routes import Key, route_for


def under_root_path(app: ASGIApp, root_path: str | None) -> ASGIApp:
    """As in vLLM, a path is served with `root_path` in front or without it."""
    if not (root := (root_path or "").rstrip("/")):
        return app

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if route_prefix := scope.get("root_path", ""):  # Serve has matched the path against it.
            scope["path"] = root + route_prefix + get_route_path(scope)
        scope["root_path"] = root + route_prefix
        await app(scope, receive, send)

    return serve


def behind_vllms_middleware(operator_app: FastAPI, openai_app: FastAPI) -> ASGIApp:
    """CORS, request ids and `--middleware` see `/health` and `/metrics` too, but not `/admin`."""
    wrapped = copy(operator_app)
    wrapped.user_middleware, wrapped.state = openai_app.user_middleware, openai_app.state

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        route = route_for(get_route_path(scope))
        app = operator_app if route and route.key is Key.ADMIN else wrapped
        await app(scope, receive, send)

    return serve
