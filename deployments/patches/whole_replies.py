"""Let us choose where a reply that is not streamed is built and serialised.

vLLM does both on the event loop, in the same function that waits for the last token.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from starlette.responses import Response
from vllm.entrypoints.openai.chat_completion import api_router as chat_router
from vllm.entrypoints.openai.completion import api_router as completion_router
from vllm.entrypoints.openai.responses import api_router as responses_router
from vllm.entrypoints.openai.responses.context import SimpleContext
from vllm.entrypoints.scale_out.token_in_token_out import api_router as tokens_router
from vllm.logprobs import FlatLogprobs
from vllm.outputs import RequestOutput
from vllm.utils.async_utils import merge_async_iterators

Make = Callable[[], Coroutine[Any, Any, Any]]
"""Makes the reply. It may run on any thread's event loop."""
Build = Callable[[Any, Sequence[RequestOutput], Make], Awaitable[Any]]
"""Gets the request, its finished outputs and a `Make`, and returns the reply."""
Handler = Callable[..., Awaitable[Any]]

_DISCONNECTED = "Client disconnected"


def build_with(state: Any, build: Build) -> None:
    chat, batch = state.openai_serving_chat, state.openai_serving_chat_batch
    _build_after_last_token(chat, "chat_completion_full_generator", build)
    _build_after_last_token(batch, "chat_completion_full_generator_batch", build)
    _build_completions(state.openai_serving_completion, build)
    _build_responses(state.openai_serving_responses, build)
    _build_after_last_token(state.serving_tokens, "serve_tokens_full_generator", build)
    state.serving_tokens.render_lock = None  # It would tie the reply to one event loop.


def wrap_chat_logprobs(state: Any, wrap: Callable[[Callable[..., Any]], Any]) -> None:
    """Wrap the functions that make a `ChatCompletionLogProbs` of `token_ids` and `top_logprobs`."""
    for serving in (state.openai_serving_chat, state.openai_serving_chat_batch):
        serving._create_chat_logprobs = wrap(serving._create_chat_logprobs)
    state.serving_tokens._create_text_logprobs = wrap(state.serving_tokens._create_text_logprobs)


def wrap_repliers(state: Any, wrap: Callable[[Handler], Handler]) -> None:
    """Wrap the methods whose result a route makes its `JSONResponse` of."""
    for serving, method in (
        (state.openai_serving_chat, "create_chat_completion"),
        (state.openai_serving_chat_batch, "create_batch_chat_completion"),
        (state.openai_serving_completion, "create_completion"),
        (state.openai_serving_responses, "create_responses"),
        (state.serving_tokens, "serve_tokens"),
    ):
        setattr(serving, method, wrap(getattr(serving, method)))


def respond_with(json_response: Callable[..., Response]) -> None:
    """Have those routes call this in place of `JSONResponse`."""
    for router in (chat_router, completion_router, responses_router, tokens_router):
        router.JSONResponse = json_response


def stream_responses_with(as_text: Callable[[Any], AsyncGenerator[str | bytes, None]]) -> None:
    """Replace what makes text of the Responses API's events. The last ones hold the whole reply."""
    responses_router._convert_stream_to_sse_events = as_text


def _build_after_last_token(serving: Any, method: str, build: Build) -> None:
    make = getattr(serving, method)

    async def wait_and_build(request: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
        is_batch = isinstance(results, list)
        last: dict[int, RequestOutput] = {}
        try:
            async for index, output in merge_async_iterators(*(results if is_batch else [results])):
                last[index] = output
        except asyncio.CancelledError:
            return serving.create_error_response(_DISCONNECTED)
        again = [_replay(last.get(index)) for index in range(len(results) if is_batch else 1)]
        replayed = again if is_batch else again[0]
        return await build(
            request, [*last.values()], partial(make, request, replayed, *args, **kwargs)
        )

    setattr(serving, method, wait_and_build)


async def _replay(output: Any) -> AsyncGenerator[Any, None]:
    if output is not None:
        yield output


def _build_completions(serving: Any, build: Build) -> None:
    make, create = serving.request_output_to_completion_response, serving.create_completion

    def put_off(outputs: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        async def make_later() -> Any:
            return make(outputs, request, *args, **kwargs)

        return partial(build, request, outputs, make_later)  # vLLM returns this untouched.

    async def create_and_build(request: Any, raw_request: Any = None) -> Any:
        result = await create(request, raw_request)
        return await result() if isinstance(result, partial) else result

    serving.request_output_to_completion_response = put_off
    serving.create_completion = create_and_build


def _build_responses(serving: Any, build: Build) -> None:
    make = serving.responses_full_generator

    async def wait_and_build(
        request: Any, params: Any, results: Any, context: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # Other contexts have parsed each token as it came, and may hold sessions with tools.
        if request.stream or not isinstance(context, SimpleContext):
            return await make(request, params, results, context, *args, **kwargs)
        context._accumulated_logprobs = FlatLogprobs()
        try:
            async for _ in results:
                pass
        except asyncio.CancelledError:
            return serving.create_error_response(_DISCONNECTED)
        unstored = request.model_copy(update={"store": False})  # The store is not for threads.
        make_later = partial(make, unstored, params, _replay(None), context, *args, **kwargs)
        response = await build(request, [context.final_output], make_later)
        stored = serving.response_store.get(request.request_id) if request.store else None
        if request.store and (stored is None or stored.status != "cancelled"):
            serving.response_store[request.request_id] = response
        return response

    serving.responses_full_generator = wait_and_build
