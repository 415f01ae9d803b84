"""Hold the requests for a sleeping model that has never run, and so has no app to check them.

Later requests wait inside its app: see `availability.py`.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.stream import GenerationFailed
from deployments.gateway.catalog import Model
from deployments.gateway.config import MAX_UPLOAD_BYTES, GatewaySettings
from deployments.gateway.http.errors import error_events, unavailable
from deployments.gateway.memory import Holding, SharedMemory
from deployments.gateway.tenants.room import Room
from scheduler_plugin.shares import Account

_EVENT_STREAM = "text/event-stream"
_STREAM_HEADERS = [(b"content-type", f"{_EVENT_STREAM}; charset=utf-8".encode())]
_TOO_MANY = "is loading, and too many requests wait for it (gateway.max_requests). Retry later"
_TOO_LARGE = "is loading, and the requests that wait for it are too large together. Retry later"


@dataclass(frozen=True)
class Waiter:
    owner: Account
    body_bytes: int
    is_stream: bool


class _Body(Holding):
    def __init__(self, tenant: str, drop: Callable[[], object]) -> None:
        super().__init__(tenant)
        self._drop = drop

    def on_eviction(self) -> None:
        self._drop()


class FirstStart:
    """The requests that wait for one model."""

    def __init__(self, limits: GatewaySettings) -> None:
        self._room, self._waiting = Room(limits.max_requests), 0
        capacity = max(MAX_UPLOAD_BYTES, 2 * limits.max_body_bytes)
        self._bodies = SharedMemory(capacity, spares_small=True)

    async def serve(
        self,
        model: Model,
        waiter: Waiter,
        app: ASGIApp,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        """Run `app` once the model has one of its own."""
        if not self._room.admits(waiter.owner, 1, 0, self._waiting):
            await unavailable(scope, model.engines.about(_TOO_MANY))(scope, receive, send)
            return
        self._count(waiter.owner, 1)
        try:
            body = await receive()
            if waiter.is_stream:  # Keep-alives need a stream that has begun.
                await send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
                send = _BegunStream(scope, send).send
            why = await self._wait(model, waiter, receive)
        finally:
            self._count(waiter.owner, -1)
        if why is not None:
            reply = unavailable(scope, why) if why else app
            await reply(scope, partial(_replay, [body], receive), send)

    def _count(self, owner: Account, change: int) -> None:
        self._waiting += change
        self._room.add(owner, change)

    async def _wait(self, model: Model, waiter: Waiter, receive: Receive) -> str | None:
        """Why the model cannot serve, or "" if it can. None if the client has left."""
        started = asyncio.create_task(_why_no_app(model))
        left = asyncio.ensure_future(receive())
        body = _Body(waiter.owner.tenant, started.cancel)
        try:
            self._bodies.grow(body, waiter.body_bytes)
            await asyncio.wait([started, left], return_when=asyncio.FIRST_COMPLETED)
            if left.done():
                return None
            return model.engines.about(_TOO_LARGE) if started.cancelled() else started.result()
        finally:
            self._bodies.release(body)
            started.cancel()
            left.cancel()


async def _why_no_app(model: Model) -> str:
    try:
        await model.wait_for_app()
    except GenerationFailed as failure:
        return failure.message
    return ""


async def _replay(unread: list[Message], receive: Receive) -> Message:
    return unread.pop() if unread else await receive()


class _BegunStream:
    """Carries an app's response on an event stream whose headers have been sent."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self._scope, self._send = scope, send
        self._status, self._is_stream, self._body = 0, False, b""

    def send(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            content_type = Headers(raw=message["headers"]).get("content-type", "")
            self._status = message["status"]
            self._is_stream = content_type.startswith(_EVENT_STREAM)
            return asyncio.sleep(0)
        if self._is_stream:
            return self._send(message)
        self._body += message.get("body", b"")
        if message.get("more_body"):
            return asyncio.sleep(0)
        return self._send({"type": "http.response.body", "body": self._as_events()})

    def _as_events(self) -> bytes:
        if self._status < 400:
            return b"data: %b\n\ndata: [DONE]\n\n" % self._body
        try:
            reply = json.loads(self._body)
            error = reply.get("error", reply)
            return error_events(self._scope, self._status, error["message"], error.get("param"))
        except (ValueError, KeyError, TypeError, AttributeError):
            return error_events(self._scope, self._status, self._body.decode(errors="replace"))
