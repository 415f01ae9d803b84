"""The loop's report on `/v1/messages`, whose replies have no room for further fields."""

import json
import logging
from collections.abc import Callable
from typing import Any

from pydantic import ConfigDict
from vllm.entrypoints.anthropic import api_router, serving
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesResponse
from vllm.exceptions import VLLMError

_LAST_DELTA = "event: message_delta\n"


class _Message(AnthropicMessagesResponse):
    model_config = ConfigDict(extra="allow")


def keep_field(messages: serving.AnthropicServingMessages, name: str) -> None:
    """Carry a field from the chat completion's choice over to the message that is made of it."""
    convert = messages.messages_full_converter

    def convert_with_field(completion: Any) -> AnthropicMessagesResponse:
        value = getattr(completion.choices[0], name, None)
        return _Message(**dict(convert(completion)), **{name: value})

    messages.messages_full_converter = convert_with_field


def annotate_event(event: str, fields_for: Callable[[bool], dict[str, Any]]) -> str:
    """Add fields to the event that has the stop reason. They depend on whether tokens ran out."""
    if not event.startswith(_LAST_DELTA):
        return event
    data = json.loads(event.partition("data: ")[2])
    data |= fields_for(data["delta"].get("stop_reason") == "max_tokens")
    return serving.wrap_data_with_event(json.dumps(data, separators=(",", ":")), "message_delta")


def log_no_refusals() -> None:
    """These routes log a traceback for each refusal and each failed stream. The others do not."""
    for module in (api_router, serving):
        module.logger.addFilter(_is_unexpected)


def _is_unexpected(record: logging.LogRecord) -> bool:
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, VLLMError | ValueError | serving._StreamError)
