"""Parse a body, and check the size and the text of each of its fields."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm.exceptions import VLLMValidationError

from deployments.gateway.config import MAX_OPTION_SIZE, MAX_TRUNCATION_RATIO, GatewaySettings
from deployments.gateway.http.body.off_loop import allow_thread_switch
from deployments.gateway.http.body.shape import Shape, TooLarge

_PROMPT_FIELDS = {
    *("messages", "input", "prompt", "tokens", "prompt_embeds", "system", "instructions"),
    *("tools", "documents", "chat_template", "chat_template_kwargs", "previous_input_messages"),
    *("query", "items", "state", "questions", "images", "audio", "videos"),
    *("token_ids", "token_offsets", "features", "content_parts", "parse_context"),
    *("generate_response", "generate_responses", "chat_request", "completion_request"),
    *("generate_chunk", "stream_state", "prompt_token_ids"),
    "kv_transfer_params",  # It may hold the prompt's token ids.
}
_SCHEMA_FIELDS = {
    "response_format",
    "structured_outputs",
    "text",
    "output_config",
    "sampling_params",
}

_MESSAGE_FIELDS = ("messages", "input", "previous_input_messages")

_FIELDS_WITH_MEDIA = ("messages", "input", "prompt_embeds", "content_parts", "features")
_MEDIA_KEYS = {
    *("url", "data", "file_data", "image_url", "audio_url", "video_url"),
    *("image_embeds", "audio_embeds", "video_embeds", "prompt_embeds"),
    *("image", "audio", "video"),
}
_KEYS_OF_JSON_TEXT = {"arguments", "json", "structural_tag"}
"""vLLM parses these strings as JSON, on the event loop."""


@dataclass
class _Totals:
    inner_json: Shape
    messages: int = 0
    tools: int = 0
    chars: int = 0

    def check(self, name: str, limits: GatewaySettings) -> None:
        for total, things, setting in (
            (self.messages, "messages", "max_messages"),
            (self.tools, "tools", "max_tools"),
            (self.chars, "characters of text", "max_text_chars"),
        ):
            if total > (limit := getattr(limits, setting)):
                message = f"The request has over {limit} {things} (gateway.{setting})."
                raise VLLMValidationError(message, parameter=name)


def parse(body: bytes, model_fields: frozenset[str], limits: GatewaySettings) -> tuple[Any, int]:
    """Return the parsed body, and the total size of its fields that hold no part of the prompt.

    Only `model_fields` count towards that size, because vLLM ignores all others.
    """
    fields = json.loads(body, object_hook=allow_thread_switch, parse_int=lambda digits: int(digits))
    if not isinstance(fields, dict):
        return fields, 0
    totals, option_size = _Totals(Shape(limits)), 0
    for name, value in fields.items():
        _check_unicode(name, "A field's name")
        if name in _MESSAGE_FIELDS and type(value) is list:
            # A batch has a list of conversations.
            totals.messages += sum(len(each) if type(each) is list else 1 for each in value)
            totals.check(name, limits)
        size = _measure(name, value, totals)
        totals.check(name[:100], limits)
        if name in model_fields and name not in _PROMPT_FIELDS:
            _check_size(name, size, limits)
            option_size += size
    _check_truncation(fields, totals.chars)
    return fields, option_size


def check_conversation(name: str, messages: list[Any], limits: GatewaySettings) -> None:
    """Check stored messages, which the request's field `name` refers to."""
    totals = _Totals(Shape(limits), messages=len(messages))
    _measure("messages", messages, totals)
    totals.check(name, limits)


def _check_truncation(fields: dict[str, Any], chars: int) -> None:
    """Refuse to cut a very long text to very few tokens, unless `truncation_side` is given.

    Without it the tokenizer truncates, keeps every piece that it cuts off, and holds the GIL while
    it frees them.
    """
    tokens, prompts = fields.get("truncate_prompt_tokens"), fields.get("prompt")
    if tokens is not None and type(prompts) is list and "messages" not in fields:
        chars = max((len(each) for each in prompts if type(each) is str), default=0)
    is_extreme = isinstance(tokens, int | float) and 0 <= tokens < chars // MAX_TRUNCATION_RATIO
    if is_extreme and not fields.get("truncation_side"):
        message = "To cut so long a text to so few tokens, give truncation_side too."
        raise VLLMValidationError(message, parameter="truncate_prompt_tokens")


def _measure(name: str, value: Any, totals: _Totals) -> int:
    """Add a field to `totals`, and return its size in values and characters of text."""
    values = chars = 0
    may_hold_media = name in _FIELDS_WITH_MEDIA
    for key, each in _walk(name, value):
        values += 1
        if type(each) is not str:
            if key == "tools" and type(each) is list:  # Messages and other tools may hold some.
                totals.tools += len(each)
            if name == "tokens" and type(each) is int and not 0 <= each < 2**32:
                raise VLLMValidationError("tokens must be token ids.", parameter=name)
            continue
        _check_unicode(each, name[:100])
        if not (may_hold_media and key in _MEDIA_KEYS):
            chars += len(each)
        if key in _KEYS_OF_JSON_TEXT:
            try:
                totals.inner_json.add(each.replace("\0", "").encode())
            except TooLarge as error:
                raise VLLMValidationError(f"In `{key}`: {error}", parameter=name[:100]) from None
    totals.chars += chars
    return values + chars


def _walk(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Every key and value in `value`, each with the nearest key above it."""
    pending = [(key, [value])]
    while pending:
        key, items = pending.pop()
        for item in items:
            yield key, item
            if type(item) is list:
                pending.append((key, item))
            elif type(item) is dict:
                pending.append(("", list(item)))
                pending.extend((inner, [each]) for inner, each in item.items())


def _check_unicode(text: str, where: str) -> None:
    """Refuse half of a surrogate pair, which JSON can spell but no tokenizer accepts."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        problem = f"holds the lone surrogate {text[error.start]!a}, which is not text"
        raise VLLMValidationError(f"{where} {problem}.", parameter=where) from None


def _check_size(name: str, size: int, limits: GatewaySettings) -> None:
    is_schema = name in _SCHEMA_FIELDS
    limit = limits.max_schema_size if is_schema else MAX_OPTION_SIZE
    if size > limit:
        setting = " (gateway.max_schema_size)" if is_schema else ""
        message = f"{name} has {size} characters and values; the limit is {limit}{setting}."
        raise VLLMValidationError(message, parameter=name)
