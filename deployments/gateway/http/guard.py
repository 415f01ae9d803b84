"""Check each request's route, key and body before an app sees it."""

import hashlib
import hmac
from collections.abc import Awaitable, Sequence
from functools import partial

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.gateway.config import GatewaySettings
from deployments.gateway.http.body_reader import BodyReader
from deployments.gateway.http.disconnect import run_until_disconnect
from deployments.gateway.http.errors import error_response, unauthorized
from deployments.gateway.http.intake import SEND_CHUNK, TENANT
from deployments.gateway.http.model_router import ModelRouter
from deployments.gateway.http.routes import ADAPTER_PATHS, App, Key, Route, route_for
from deployments.gateway.http.tenant_gate import TenantGate
from deployments.gateway.tenants.config import NOBODY
from deployments.patches.route_path import get_route_path

_NEEDS_ADMIN_KEY = "needs `Authorization: Bearer KEY`, with the server's THINKSERVE_ADMIN_KEY."
_ADAPTERS_ARE_FIXED = (
    "To change adapters, start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
)
_RETRY_AFTER = (b"retry-after", b"1")


class Guard:
    """Passes each request that it does not refuse to vLLM's app or to the operator's."""

    def __init__(
        self,
        models: ModelRouter,
        operator_app: ASGIApp,
        *,
        api_keys: Sequence[str],
        admin_key: str,
        limits: GatewaySettings,
        tenants: TenantGate | None = None,
    ) -> None:
        self._models, self._operator_app = models, operator_app
        self._api_keys = [_digest(key.encode()) for key in api_keys]
        self._admin_keys = [_digest(admin_key.encode())] if admin_key else []
        self._tenants = tenants
        self._bodies = BodyReader(limits)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._models.front(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})

        app = self._choose_app(scope)
        if self._tenants and not isinstance(app, Response):
            return await self._tenants.serve(partial(self._serve, app), scope, receive, send)
        return await self._serve(app, scope, receive, send)

    async def _serve(
        self, app: ASGIApp | ModelRouter, scope: Scope, receive: Receive, send: Send
    ) -> None:
        body = app if isinstance(app, Response) else await self._bodies.read(scope, receive)
        if isinstance(body, Response):  # The route check or the body check refused the request.
            return await body(scope, receive, _with_retry_after(send))
        if isinstance(app, ModelRouter):
            app = await app.choose(scope, body)
        scope[SEND_CHUNK] = send
        try:
            return await run_until_disconnect(app, scope, body, receive, _with_retry_after(send))
        finally:
            scope[SEND_CHUNK] = _send_nothing  # `send` refers to the scope, which makes a cycle.

    def _choose_app(self, scope: Scope) -> ASGIApp | ModelRouter:
        """The app that serves the request, or the response that refuses it."""
        scope[TENANT] = NOBODY
        path = get_route_path(scope)
        route = route_for(path)
        if route is None or route.refusal:
            if not self._vllm_offers(scope):
                return self._models.front  # For its 404, or its redirect from a final slash.
            route = route or Route(path, App.OPENAI, Key.API)
        if route.path in ADAPTER_PATHS and not self._vllm_offers(scope):
            return error_response(404, _ADAPTERS_ARE_FIXED)
        # A browser's CORS preflight carries no key.
        needs_api_key = route.key in (Key.API, Key.PLAIN) and scope["method"] != "OPTIONS"
        if needs_api_key and (refusal := self._identify(scope, route)):
            return refusal
        if route.key is Key.ADMIN and not _which_key(self._admin_keys, scope):
            message = f"{route.path.removesuffix('/{path:path}')} {_NEEDS_ADMIN_KEY}"
            return error_response(401, message, headers={"WWW-Authenticate": "Bearer"})
        if why := route.refusal:
            return error_response(501, f"thinkserve does not serve {route.path}: {why}")
        return self._models if route.app is App.OPENAI else self._operator_app

    def _identify(self, scope: Scope, route: Route) -> Response | None:
        if not self._api_keys and not self._tenants:
            return None
        digests = _digests_offered(scope) if self._tenants else []
        _accept_anthropics_header(self._api_keys, scope)
        number = _which_key(self._api_keys, scope)
        if self._tenants:
            return self._tenants.identify(scope, route, digests, number)
        return None if number else unauthorized()

    def _vllm_offers(self, scope: Scope) -> bool:
        routes = self._models.front.routes
        return any(route.matches(scope)[0] is not Match.NONE for route in routes)


def _digest(key: bytes) -> bytes:
    """Hash a key, so that the time taken to compare it does not reveal even its length."""
    return hashlib.sha256(key).digest()


def _which_key(keys: Sequence[bytes], scope: Scope) -> int | None:
    """The number, from 1, of the key that the request bears. None if it bears none of `keys`."""
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    offered = _digest(key.encode("latin-1"))
    matches = [hmac.compare_digest(offered, known) for known in keys]
    return matches.index(True) + 1 if scheme.lower() == "bearer" and any(matches) else None


def _digests_offered(scope: Scope) -> list[bytes]:
    headers = Headers(scope=scope)
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return [_digest(key.encode("latin-1")) for key in keys if key]


def _accept_anthropics_header(keys: Sequence[bytes], scope: Scope) -> None:
    """Copy the `x-api-key` of Anthropic's clients to `Authorization`, which is all vLLM reads."""
    if (key := Headers(scope=scope).get("x-api-key")) and not _which_key(keys, scope):
        MutableHeaders(scope=scope)["authorization"] = f"Bearer {key}"


async def _send_nothing(message: Message) -> None:
    """Drop a late message. The app is shielded, so it may outlive a cancelled request."""


def _with_retry_after(send: Send) -> Send:
    def send_on(message: Message) -> Awaitable[None]:
        if message.get("status") == 503:
            message["headers"] = [*message["headers"], _RETRY_AFTER]
        return send(message)

    return send_on
