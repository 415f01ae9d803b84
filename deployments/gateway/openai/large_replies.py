"""Build and serialise a large whole reply in a thread, so that other streams go on meanwhile."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from pydantic import BaseModel
from starlette.responses import JSONResponse, Response, StreamingResponse
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.outputs import RequestOutput

from deployments.gateway.openai import reply_json
from deployments.gateway.openai.reply_json import POSITIONS_PER_PIECE, SerialisedLogprobs
from deployments.gateway.openai.request_context import current_context
from deployments.gateway.threads import Result, SharedThread
from deployments.patches import whole_replies
from deployments.patches.whole_replies import Handler, Make

# A reply's cost is counted in tokens of plain text.
_COST_OF_A_LOGPROB, _COST_OF_A_CHOICE = 8, 128
INLINE_COST = 2**14
"""Up to this, a reply takes some ten milliseconds."""
_LARGE_COST = 2**19

_CLOSING_EVENTS = {
    *("response.content_part.done", "response.output_item.done"),
    *("response.completed", "response.incomplete"),
}

# Two threads, so that a reply that takes a moment never waits for one that takes many seconds.
_ordinary, _large = SharedThread("ordinary-replies"), SharedThread("large-replies")

_cost: ContextVar[int] = ContextVar("reply_cost", default=0)
_parts: ContextVar[list[bytes]] = ContextVar("reply_parts")
"""The JSON of the reply, on its way past vLLM's route."""


def build_in_a_thread(state: Any) -> None:
    """Call this before anything wraps the handlers, so that their wrappers see finished replies."""
    whole_replies.build_with(state, _build)
    whole_replies.wrap_chat_logprobs(state, _serialising_as_it_goes)


def serialise_in_a_thread(state: Any) -> None:
    """Call this last, as later wrappers would get a large reply without its choices."""
    whole_replies.wrap_repliers(state, _serialising)
    whole_replies.respond_with(_json_response)
    whole_replies.stream_responses_with(as_text)


async def _build(request: Any, outputs: Sequence[RequestOutput], make: Make) -> Any:
    has_prompt = getattr(request, "echo", False) or getattr(request, "return_token_ids", False)
    _cost.set(cost := sum(_cost_of(each, bool(has_prompt)) for each in outputs))
    if cost <= INLINE_COST:
        return await make()
    return await _in_a_thread(cost, lambda: asyncio.run(make()))


def _cost_of(result: RequestOutput, has_prompt: bool) -> int:
    for_each_choice = _COST_OF_A_CHOICE + has_prompt * len(result.prompt_token_ids or ())
    if result.prompt_logprobs:
        logprobs = sum(len(position or ()) for position in result.prompt_logprobs)
        for_each_choice += _COST_OF_A_LOGPROB * logprobs
    return sum(
        for_each_choice
        + len(choice.token_ids)
        + _COST_OF_A_LOGPROB * getattr(choice.logprobs, "num_entries", 0)
        for choice in result.outputs
    )


async def _in_a_thread(cost: int, work: Callable[[], Result]) -> Result:
    thread = _large if cost > _LARGE_COST else _ordinary
    return await thread.run(current_context().tenant.name, work)


def _serialising_as_it_goes(create: Callable[..., Any]) -> Callable[..., Any]:
    def create_logprobs(*, token_ids: Any, top_logprobs: Any, **options: Any) -> Any:
        if _cost.get() <= INLINE_COST:
            return create(token_ids=token_ids, top_logprobs=top_logprobs, **options)
        starts = range(0, len(token_ids), POSITIONS_PER_PIECE)
        pieces = (slice(start, start + POSITIONS_PER_PIECE) for start in starts)
        return SerialisedLogprobs.of(
            create(token_ids=token_ids[each], top_logprobs=list(top_logprobs[each]), **options)
            for each in pieces
        )

    return create_logprobs


def _serialising(handler: Handler) -> Handler:
    async def handle(*args: Any, **kwargs: Any) -> Any:
        reply = await handler(*args, **kwargs)
        if not isinstance(reply, BaseModel) or isinstance(reply, ErrorResponse):
            return reply
        if (cost := _cost.get() or cost_of_a_response(reply)) <= INLINE_COST:
            return reply
        _parts.set(await _in_a_thread(cost, partial(reply_json.parts_of, reply)))
        long = (name for name in reply_json.LONG_FIELDS if isinstance(vars(reply).get(name), list))
        return reply.model_copy(update={name: [] for name in long})

    return handle


async def as_text(events: AsyncGenerator[Any, None]) -> AsyncGenerator[str | bytes, None]:
    async for event in events:
        if isinstance(event, bytes):  # The store keeps a background response's events as text.
            yield event
            continue
        head = f"event: {event.type}\ndata: "
        if event.type in _CLOSING_EVENTS and (cost := cost_of_a_response(event)) > INLINE_COST:
            parts = await _in_a_thread(cost, partial(reply_json.parts_of, event))
            yield b"".join([head.encode(), *parts, b"\n\n"])
        else:
            yield f"{head}{event.model_dump_json(by_alias=True)}\n\n"


def cost_of_a_response(value: Any) -> int:
    """That of the logprobs in a reply or an event of the Responses API."""
    if isinstance(value, list):
        return sum(map(cost_of_a_response, value))
    if not isinstance(value, BaseModel):
        return 0
    if logprobs := getattr(value, "logprobs", None):
        return _COST_OF_A_LOGPROB * len(logprobs) * (1 + len(logprobs[0].top_logprobs))
    parts = ("response", "output", "item", "content", "part")
    return sum(cost_of_a_response(vars(value).get(name)) for name in parts)


def _json_response(
    content: Any, status_code: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    if not (parts := _parts.get(None)):
        return JSONResponse(content, status_code, headers)
    headers = {**(headers or {}), "content-length": str(sum(map(len, parts)))}
    return StreamingResponse(_one_by_one(parts), status_code, headers, JSONResponse.media_type)


async def _one_by_one(parts: list[bytes]) -> AsyncGenerator[bytes, None]:
    """Each part is freed once it is sent, and a client that reads slowly holds up only itself."""
    parts.reverse()
    while parts:
        yield parts.pop()
        await asyncio.sleep(0)
