"""Before a shutdown: fail the health check, refuse new work, and let open requests finish."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.gateway.http.errors import error_events, unavailable
from deployments.gateway.http.routes import Kind, route_for
from deployments.patches.route_path import get_route_path

_SHUTTING_DOWN = "The server is shutting down. Retry the request."
_ERROR_TIMEOUT_S = 1
"""How long a client that has stopped reading may hold up the error that ends its stream."""


class Drain:
    """Counts open requests, and refuses new ones after `begin`, except for metrics and admin."""

    def __init__(self, app: ASGIApp) -> None:
        self.why_unhealthy = ""
        """While this is set, health checks fail with it. Other requests are still served."""
        self._app = app
        self._has_begun = False
        self._open: set[asyncio.Timeout] = set()

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def begin(self) -> None:
        self._has_begun = True

    def cut(self) -> None:
        """End each open request with a 503, or with an error event if it is streaming."""
        for timeout in self._open:
            if not timeout.expired():
                timeout.reschedule(asyncio.get_running_loop().time())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _kind_of(scope) not in (Kind.WORK, Kind.HEALTH):
            await self._app(scope, receive, send)
        elif self._has_begun:
            await _refusal(scope)(scope, receive, send)
        elif self.why_unhealthy and _kind_of(scope) is Kind.HEALTH:
            await unavailable(scope, self.why_unhealthy)(scope, receive, send)
        else:
            await self._serve_until_cut(scope, receive, send)

    async def _serve_until_cut(self, scope: Scope, receive: Receive, send: Send) -> None:
        content_type: str | None = None
        is_complete = False
        timeout = asyncio.timeout(None)

        def send_until_cut(message: Message) -> Awaitable[None]:
            if timeout.expired():  # The app is shielded, so it may still send after the cut.
                return asyncio.sleep(0)
            return send(message) if message.get("more_body") else start_or_end(message)

        async def start_or_end(message: Message) -> None:
            nonlocal content_type, is_complete
            await send(message)
            if message["type"] == "http.response.start":
                content_type = Headers(raw=message.get("headers", [])).get("content-type", "")
            else:
                is_complete = True

        try:
            async with timeout:
                self._open.add(timeout)
                await self._app(scope, receive, send_until_cut)
        except TimeoutError:
            if not timeout.expired():
                raise
            with suppress(TimeoutError):
                async with asyncio.timeout(_ERROR_TIMEOUT_S):
                    if content_type is None:
                        await _refusal(scope)(scope, receive, send)
                    elif content_type.startswith("text/event-stream") and not is_complete:
                        events = error_events(scope, 503, _SHUTTING_DOWN)
                        await send({"type": "http.response.body", "body": events})
        finally:
            self._open.discard(timeout)


def _kind_of(scope: Scope) -> Kind | None:
    route = route_for(get_route_path(scope))
    return route.kind if route else None


def _refusal(scope: Scope) -> Response:
    return unavailable(scope, _SHUTTING_DOWN, {"Retry-After": "1", "Connection": "close"})
