"""What happens to a request between vLLM's router and its handler, on every route.

Its body is validated off the event loop, and its response starts only once the engines have it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute, request_response
from pydantic import BaseModel, InstanceOf, TypeAdapter
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.exceptions import VLLMError, VLLMValidationError

from deployments.gateway.config import GatewaySettings
from deployments.gateway.http.body import fields, off_loop
from deployments.gateway.http.body.validator import RequestValidator
from deployments.gateway.http.errors import shorten_vllms_messages
from deployments.gateway.http.routes import route_for
from deployments.gateway.openai import admission

logger = logging.getLogger("ray.serve")

_MALFORMED = (LookupError, AttributeError, AssertionError, NotImplementedError, RecursionError)
"""What vLLM's rendering raises on a body that fits the schema and still makes no sense."""


def add_intake(app: FastAPI, limits: GatewaySettings) -> None:
    shorten_vllms_messages()
    for route in app.routes:
        if isinstance(route, APIRoute) and "POST" in route.methods and route_for(route.path):
            handler = request_response(_Handler(route, limits).handle)
            route.app = partial(_hold_response, handler, limits)


class _Handler:
    def __init__(self, route: APIRoute, limits: GatewaySettings) -> None:
        self._handle: Callable[[Request], Awaitable[Response]] = route.get_route_handler()
        self._limits = limits
        request_type: Any = Any
        if (body := route.body_field) is not None:
            request_type = body.field_info.annotation
            body._type_adapter = TypeAdapter(InstanceOf[BaseModel])  # Do not validate it twice.
        self._validator = RequestValidator(request_type)
        models = getattr(request_type, "__args__", [request_type])
        self._fields = frozenset(f for each in models for f in getattr(each, "model_fields", ()))

    async def handle(self, request: Request) -> Response:
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if (body := await request.body()) and media_type.endswith(("/json", "+json")):
            # FastAPI takes the body from this cache.
            request._json = await off_loop.run(len(body), self._read, body)
        try:
            return await self._handle(request)
        except _MALFORMED as error:
            if admission.current_claim().decided.is_set():
                raise
            logger.debug("A request could not be rendered.", exc_info=True)
            raise VLLMValidationError(f"The request cannot be rendered: {error!r:.200}") from None

    def _read(self, body: bytes) -> Any:
        try:
            return self._validator.validate(fields.parse(body, self._fields, self._limits))
        except (RequestValidationError, VLLMError):
            raise
        except ValueError as error:
            raise HTTPException(400, f"The body is not valid JSON: {error}") from None


async def _hold_response(
    app: ASGIApp, limits: GatewaySettings, scope: Scope, receive: Receive, send: Send
) -> None:
    """vLLM starts a stream before it submits the request, so a refusal would come after a 200."""
    held: list[Message] = []
    holding = True

    async def send_or_hold(message: Message) -> None:
        claim.response_started = True
        if holding:
            held.append(message)
        else:
            await send(message)

    with admission.new_claim(limits) as claim:
        responding = asyncio.ensure_future(app(scope, receive, send_or_hold))
        responding.add_done_callback(lambda _: claim.decided.set())
        try:
            await claim.decided.wait()
            if claim.refusal is not None:
                responding.cancel()
                await asyncio.wait([responding])
                raise claim.refusal
            while held:
                await send(held.pop(0))
            holding = False
            await responding
        finally:
            responding.cancel()
