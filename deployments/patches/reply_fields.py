"""Add a field to the replies of the Responses, Anthropic and Cohere APIs.

vLLM builds these replies outside the handlers that `handlers.py` wraps, and drops unknown fields.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import BaseModel, create_model
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse


def add_to_responses(state: Any, add: Callable[[ResponsesResponse], None]) -> None:
    """Call `add` on each finished response: whole or streamed, in the background or not.

    The wrapped method returns the very object that it stores, so a later reader sees them too.
    """
    serving = state.openai_serving_responses
    make_response = serving.responses_full_generator

    async def make_with_fields(*args: Any, **kwargs: Any) -> Any:
        response = await make_response(*args, **kwargs)
        if isinstance(response, ResponsesResponse):
            add(response)
        return response

    serving.responses_full_generator = make_with_fields


def keep_in_converted_replies(state: Any, name: str) -> None:
    """Carry a field from a chat completion's choice over to the Anthropic or Cohere reply."""
    anthropic, cohere = state.anthropic_serving_messages, state.cohere_serving_chat_v2
    anthropic.messages_full_converter = _keeping(name, anthropic.messages_full_converter)
    if cohere is not None:  # vLLM offers that API only if the `cohere` package is installed.
        cohere._chat_completion_to_v2 = _keeping(name, cohere._chat_completion_to_v2)


def _keeping(name: str, convert: Callable[..., Any]) -> Callable[..., BaseModel]:
    def convert_with_field(completion: Any, *args: Any) -> BaseModel:
        reply, value = convert(completion, *args), getattr(completion.choices[0], name, None)
        reply_type: Any = type(reply)
        return _with_room_for(name, reply_type)(**dict(reply), **{name: value})

    return convert_with_field


@cache
def _with_room_for(name: str, reply_type: type[BaseModel]) -> type[BaseModel]:
    field: dict[str, Any] = {name: (Any, None)}
    return create_model(reply_type.__name__, __base__=reply_type, **field)
