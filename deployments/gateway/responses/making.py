"""Between vLLM's making of a response and the store: fetch the previous one, and store the new."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import GenerationError, GracefulHTTPError, VLLMValidationError

from deployments.gateway.config import GatewaySettings
from deployments.gateway.http.body import off_loop
from deployments.gateway.http.intake import TENANT
from deployments.gateway.openai import large_replies, reply_json
from deployments.gateway.responses import history
from deployments.gateway.responses.finder import Finder, Found, OutOfReach
from deployments.gateway.responses.reading import Reading
from deployments.gateway.responses.record import (
    UNFINISHED,
    Key,
    Part,
    Record,
    Running,
    in_pieces,
    pieces_of_event,
)
from deployments.gateway.responses.store import Store
from deployments.patches.response_store import Dicts, Handler

_TOO_LARGE = "This background response does not fit into `gateway.max_stored_bytes`."
_UNREADABLE_ID = "A background response is read by its URL, so its id cannot be empty or hold a /."
_NO_ANSWER_YET = "The previous response is still running. Wait for it to end, or cancel it."
_ERROR_EVENT = b"event: error\ndata: "

logger = logging.getLogger("ray.serve")


@dataclass
class _Turn:
    """One request for a response. A background task inherits it."""

    tenant: str
    dicts: Dicts = field(default_factory=Dicts)
    input_bytes: int = 0
    """Of the body and the previous response, to tell whether packing needs a thread."""
    history: list[bytes] = field(default_factory=list)
    """That of a background response, on its way from the rendering to the record."""
    record: Record | None = None
    """That of a background response."""
    error: dict[str, str] = field(default_factory=dict)
    """Why a background response failed."""


_turn: ContextVar[_Turn] = ContextVar("turn")


class Making:
    """The hooks of `patches/response_store.py`, for every model's app."""

    def __init__(
        self,
        store: Store,
        finder: Finder,
        wait_until_known: Callable[[], Awaitable[None]],
        limits: GatewaySettings,
    ) -> None:
        self._store, self._finder, self._wait_until_known = store, finder, wait_until_known
        self._limits = limits

    def dicts(self) -> Dicts:
        return _turn.get().dicts

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        token = _turn.set(_Turn(scope[TENANT].owner))
        try:
            await app(scope, receive, send)
        finally:
            _turn.reset(token)

    async def create(self, create: Handler, request: ResponsesRequest, http: Request) -> Any:
        turn = _turn.get()
        turn.input_bytes = len(await http.body())
        if request.background and (not request.request_id or "/" in request.request_id):
            raise VLLMValidationError(_UNREADABLE_ID, parameter="request_id")
        if request.store:
            await self._wait_until_known()
        if request.previous_response_id is not None:
            try:
                await self._finder.use(Key(turn.tenant, request.previous_response_id), self._fetch)
            except OutOfReach as error:
                raise GracefulHTTPError(str(error), HTTPStatus.SERVICE_UNAVAILABLE) from None
        result = await create(request, http)
        if not (task := turn.dicts.tasks.get(request.request_id)):
            return result
        # Nothing has been awaited since vLLM made the task, so it has yet to start.
        record = turn.record = self._open_in_background(request, task)
        if record.is_evicted:
            raise VLLMValidationError(_TOO_LARGE, parameter="background")
        found = Found(record.head, None)
        await self._claim_id(request, record)
        return Reading(self._finder).events(found, http.scope) if request.stream else result

    async def rendered(self, request: ResponsesRequest, messages: list[Any]) -> None:
        turn = _turn.get()
        if request.background and not turn.record:
            turn.history = await off_loop.run(turn.input_bytes, history.pack, messages, [])

    async def streamed(self, events: AsyncGenerator[Any, None]) -> None:
        turn = _turn.get()
        assert turn.record is not None
        async for text in large_replies.as_text(events):
            event = text.encode() if isinstance(text, str) else text
            self._store.append(turn.record, "events", pieces_of_event(event))
            if event.startswith(_ERROR_EVENT):
                sent = json.loads(event.removeprefix(_ERROR_EVENT))
                turn.error.update(code=sent["code"], message=sent["message"])

    async def finished(self, request: ResponsesRequest, response: ResponsesResponse) -> None:
        """This runs before the client gets the reply, or the last event."""
        turn, store = _turn.get(), self._store
        messages = turn.dicts.messages[request.request_id]
        size = turn.input_bytes + large_replies.cost_of_a_response(response)
        size += response.usage.output_tokens if response.usage else 0
        parts = await off_loop.run(size, _parts_of, response, messages)
        if turn.record is None:
            record = store.open(Key(turn.tenant, request.request_id))
            store.write(record, response.status, parts)
            store.finish(record)
            await self._claim_id(request, record)
        elif turn.record.status == UNFINISHED:
            store.write(turn.record, response.status, parts)

    async def _fetch(self, found: Found) -> None:
        if found.head.status == UNFINISHED:
            raise VLLMValidationError(_NO_ANSWER_YET, parameter="previous_response_id")
        turn, name = _turn.get(), found.head.key.id
        pieces = await self._finder.whole(found, "history")
        turn.input_bytes += (size := sum(map(len, pieces)))
        previous = await off_loop.run(size, history.unpack, pieces, self._limits)
        turn.dicts.add_previous(name, *previous)

    def _open_in_background(self, request: ResponsesRequest, task: asyncio.Task[None]) -> Record:
        turn, store = _turn.get(), self._store
        queued = turn.dicts.responses[request.request_id]
        running = Running(task, partial(_reply_as, queued, turn.error))
        task.add_done_callback(partial(_note_failure, turn.error))  # Before the store's own.
        parts: dict[Part, list[bytes]] = {"events": []} if request.stream else {}
        parts |= {"reply": running.reply_as(UNFINISHED), "history": turn.history}
        turn.history = []
        store.write(record := store.open(Key(turn.tenant, request.request_id)), UNFINISHED, parts)
        store.run(record, running)
        return record

    async def _claim_id(self, request: ResponsesRequest, record: Record) -> None:
        if "request_id" in request.model_fields_set:  # No other response has an id that vLLM made.
            await self._finder.forget_elsewhere(record)


def _parts_of(response: ResponsesResponse, messages: list[Any]) -> dict[Part, list[bytes]]:
    reply = in_pieces(reply_json.parts_of(response))
    return {"reply": reply, "history": history.pack(messages, response.output)}


def _note_failure(error: dict[str, str], task: asyncio.Task[None]) -> None:
    if task.cancelled() or not isinstance(failure := task.exception(), Exception):
        return
    if not isinstance(failure, GenerationError):
        logger.error("A background response failed.", exc_info=failure)
    described = create_error_response(failure).error
    error.update(code=described.type, message=described.message)


def _reply_as(queued: ResponsesResponse, error: dict[str, str], status: str) -> list[bytes]:
    changes = {"status": status} | ({"error": error} if error else {})
    return in_pieces(reply_json.parts_of(queued.model_copy(update=changes)))
