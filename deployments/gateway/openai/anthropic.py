"""The loop's report on `/v1/messages`, whose replies have no room for further fields."""

import json
import logging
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


def is_last_delta(event: str) -> bool:
    """Whether this is the event that has the stop reason."""
    return event.startswith(_LAST_DELTA)


def with_fields(event: str, fields: dict[str, Any]) -> str:
    data = json.loads(event.partition("data: ")[2]) | fields
    return serving.wrap_data_with_event(json.dumps(data, separators=(",", ":")), "message_delta")


def log_no_refusals() -> None:
    """These routes log a traceback for each refusal and each failed stream. The others do not."""
    for module in (api_router, serving):
        module.logger.addFilter(_is_unexpected)


def _is_unexpected(record: logging.LogRecord) -> bool:
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, VLLMError | ValueError | serving._StreamError)
