"""Keep the Responses API's state in a store of ours. vLLM has no hook for one.

It keeps four dicts for ever, which no other process can read. Here each request gets dicts of its
own, and hooks fill them beforehand and store what it makes.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from fastapi import FastAPI
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.entrypoints.serve.engine.protocol import ErrorResponse

Handler = Callable[..., Awaitable[Any]]

_CREATE = "/v1/responses"
_RETRIEVE, _CANCEL = "/v1/responses/{response_id}", "/v1/responses/{response_id}/cancel"


@dataclass
class Dicts:
    """What vLLM takes for its store, during one request."""

    messages: dict[str, list[Any]] = field(default_factory=dict)
    responses: dict[str, ResponsesResponse] = field(default_factory=dict)
    tasks: dict[str, asyncio.Task[None]] = field(default_factory=dict)

    def add_previous(self, name: str, messages: list[Any], output: list[Any]) -> None:
        self.messages[name] = messages
        self.responses[name] = ResponsesResponse.model_construct(
            id=name, output=output, status="completed"
        )


class Hooks(Protocol):
    def dicts(self) -> Dicts:
        """Those of the current request."""

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Wraps the route that makes a response."""

    async def create(self, create: Handler, request: ResponsesRequest, http: Request) -> Any:
        """Wraps its handler. It must replace the stream of a background response."""

    async def rendered(self, request: ResponsesRequest, messages: list[Any]) -> None: ...

    async def streamed(self, events: AsyncGenerator[Any, None]) -> None:
        """Read a background response's events, in its task."""

    async def finished(self, request: ResponsesRequest, response: ResponsesResponse) -> None:
        """Gets each response that is to be stored."""


def take_over(app: FastAPI, hooks: Hooks) -> None:
    """Call this after whatever changes a finished response, and before what watches its task."""
    serving = app.state.openai_serving_responses
    render, make = serving._render_resolved_response_inputs, serving.responses_full_generator

    async def render_and_tell(request: Any, *args: Any, **kwargs: Any) -> Any:
        result = await render(request, *args, **kwargs)
        if not isinstance(result, ErrorResponse):
            await hooks.rendered(request, result.messages)
        return result

    async def make_and_tell(request: Any, *args: Any, **kwargs: Any) -> Any:
        response = await make(request, *args, **kwargs)
        if request.store and isinstance(response, ResponsesResponse):
            await hooks.finished(request, response)
        return response

    async def stream_in_background(*args: Any, **kwargs: Any) -> None:
        await hooks.streamed(serving.responses_stream_generator(*args, **kwargs))

    serving.msg_store = _Current(lambda: hooks.dicts().messages)
    serving.response_store = _Current(lambda: hooks.dicts().responses)
    serving.background_tasks = _Current(lambda: hooks.dicts().tasks)
    serving._create_responses = partial(hooks.create, serving._create_responses)
    serving._render_resolved_response_inputs = render_and_tell
    serving.responses_full_generator = make_and_tell
    serving._run_background_request_stream = stream_in_background
    routes: list[Any] = app.routes
    for route in routes:
        if getattr(route, "path", "") == _CREATE:
            route.app = partial(hooks.serve, route.app)


def replace_routes(app: FastAPI, retrieve: Handler, cancel: Handler) -> None:
    routes: list[Any] = app.routes
    routes[:] = [each for each in routes if getattr(each, "path", "") not in (_RETRIEVE, _CANCEL)]
    app.get(_RETRIEVE)(retrieve)
    app.post(_CANCEL)(cancel)


class _Current(MutableMapping[str, Any]):
    """Whichever dict `get` returns at the time."""

    def __init__(self, get: Callable[[], dict[str, Any]]) -> None:
        self._get = get

    def __getitem__(self, name: str) -> Any:
        return self._get()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._get()[name] = value

    def __delitem__(self, name: str) -> None:
        del self._get()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._get())

    def __len__(self) -> int:
        return len(self._get())
