"""Wrap the method that handles each of vLLM's generation APIs.

vLLM has no hook that sees both the parsed request and its reply. Middleware would see only bytes.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

Handler = Callable[[Any, Any], Awaitable[Any]]
"""From the parsed request and Starlette's to a reply, an error or a stream of events."""
Api = Literal["openai", "responses", "anthropic", "cohere", "tokens"]
"""Whose events a stream has. `openai` stands for both kinds of completion."""

_HANDLERS: tuple[tuple[str, str, Api], ...] = (
    ("openai_serving_chat", "create_chat_completion", "openai"),
    ("openai_serving_chat_batch", "create_batch_chat_completion", "openai"),
    ("openai_serving_completion", "create_completion", "openai"),
    ("openai_serving_responses", "create_responses", "responses"),
    ("anthropic_serving_messages", "create_chat_completion", "anthropic"),
    ("cohere_serving_chat_v2", "create_chat_completion", "cohere"),
    ("serving_tokens", "serve_tokens", "tokens"),
)


def wrap_handlers(state: Any, wrap: Callable[[Handler, Api], Handler]) -> None:
    for name, method, api in _HANDLERS:
        if (serving := getattr(state, name)) is not None:
            setattr(serving, method, wrap(getattr(serving, method), api))
