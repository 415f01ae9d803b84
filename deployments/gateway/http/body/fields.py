"""Parse a body, and check the size and the text of each of its fields."""

import json
from collections.abc import Iterator
from typing import Any

from vllm.exceptions import VLLMValidationError

from deployments.gateway.config import MAX_OPTION_SIZE, GatewaySettings
from deployments.gateway.http.body.off_loop import let_others_run
from deployments.gateway.http.body.shape import Shape, TooLarge

_PROMPT_FIELDS = {
    *("messages", "input", "prompt", "tokens", "prompt_embeds", "system", "instructions"),
    *("tools", "documents", "chat_template", "chat_template_kwargs", "previous_input_messages"),
    "kv_transfer_params",  # It may hold the prompt's token ids.
}
_SCHEMA_FIELDS = {"response_format", "structured_outputs", "text", "output_config"}

_MEDIA_KEYS = {
    *("url", "data", "file_data", "image_url", "audio_url", "video_url"),
    *("image_embeds", "audio_embeds", "video_embeds", "prompt_embeds"),
}
_KEYS_OF_JSON_TEXT = {"arguments", "json", "structural_tag"}
"""vLLM parses these strings as JSON, on the event loop."""


def parse(body: bytes, model_fields: frozenset[str], limits: GatewaySettings) -> Any:
    """Fields outside `model_fields` may have any size, since vLLM ignores them."""
    fields = json.loads(body, object_hook=let_others_run, parse_int=lambda digits: int(digits))
    if not isinstance(fields, dict):
        return fields
    text_chars, inner_json = 0, Shape(limits)
    for name, value in fields.items():
        _check_unicode(name, "A field's name")
        values, chars = _measure(name, value, inner_json)
        text_chars += chars
        if text_chars > limits.max_text_chars:
            limit = f"{limits.max_text_chars} characters of text (gateway.max_text_chars)"
            raise VLLMValidationError(f"The request has over {limit}.", parameter=name[:100])
        if name in model_fields and name not in _PROMPT_FIELDS:
            _check_size(name, values + chars, limits)
    return fields


def _measure(name: str, value: Any, inner_json: Shape) -> tuple[int, int]:
    """How many values a field has, and how many characters of text."""
    values = chars = 0
    may_hold_media = name in ("messages", "input", "prompt_embeds")
    for key, each in _walk(name, value):
        values += 1
        if type(each) is not str:
            if name == "tokens" and type(each) is int and not 0 <= each < 2**32:
                raise VLLMValidationError("tokens must be token ids.", parameter=name)
            continue
        _check_unicode(each, name[:100])
        if not (may_hold_media and key in _MEDIA_KEYS):
            chars += len(each)
        if key in _KEYS_OF_JSON_TEXT:
            try:
                inner_json.add(each.replace("\0", "").encode())
            except TooLarge as error:
                raise VLLMValidationError(f"In `{key}`: {error}", parameter=name[:100]) from None
    return values, chars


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
    """JSON can spell half of a surrogate pair, which no tokenizer or message format takes."""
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
