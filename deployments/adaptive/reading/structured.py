"""Reading tool calls and JSON into one spelling, so that equal content gives equal text."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

_CALL_MARKER = re.compile(r"[<\[][^<>\[\]\s]{0,8}tool.?call[^<>\[\]\s]{0,24}[>\]]", re.IGNORECASE)
_OPENINGS = ("<", "[", "{")


class _Inexact(ValueError):
    """Python's value would not hold all that the JSON says."""


def may_open_a_call(reply: str) -> bool:
    """False as soon as the reply has begun with prose."""
    return reply.lstrip()[:1] in ("", *_OPENINGS)


def read_json(reply: str) -> str:
    """Empty unless all of `reply` is one JSON value.

    JSON that has a repeated key, or a number that no float holds, stays as it is written.
    """
    try:
        json.loads(reply)
        return _spelled(_parse(reply))
    except _Inexact:
        return reply.strip()
    except (ValueError, RecursionError):
        return ""


def read_arguments(text: str) -> Any:
    """The value of a call's arguments. If they cannot be read exactly, their text."""
    try:
        return _parse(text.strip() or "{}")
    except (ValueError, RecursionError):
        return text


def is_exact(number: str) -> bool:
    """Whether a float holds this JSON number, neither rounded nor out of range."""
    try:
        return math.isfinite(value := float(number)) and Decimal(number) == Decimal(repr(value))
    except InvalidOperation:  # Even Decimal has a largest exponent.
        return False


def read_calls(reply: str) -> str:
    """The calls in `reply`, without the prose round them. Empty if it makes none.

    Most families write a call between markers such as `<tool_call>`. Under `tool_choice`, vLLM may
    force bare JSON. Calls that are JSON objects with a name are spelled as `spell_calls` does.
    """
    parts = _CALL_MARKER.split(reply)
    if len(parts) == 1:
        return _as_calls([reply]) or read_json(reply)
    # Mistral's calls have no closing marker. In other families, prose may follow the last one.
    markers = _CALL_MARKER.findall(reply)
    is_closed = markers[-1] != markers[0]
    calls = [part.strip() for part in parts[1 : -1 if is_closed else None] if part.strip()]
    return _as_calls(calls) or "\n".join(map(_with_json_respelled, calls))


def spell_calls(calls: Iterable[tuple[str, Any]]) -> str:
    """A JSON list of these names and arguments. Empty if there are none."""
    listed = [{"name": name, "arguments": arguments} for name, arguments in calls]
    try:
        return read_json(json.dumps(listed)) if listed else ""
    except RecursionError:
        return ""


def _as_calls(texts: list[str]) -> str:
    try:
        values = [_parse(text) for text in texts]
    except (ValueError, RecursionError):
        return ""
    calls = [call for value in values for call in (value if isinstance(value, list) else [value])]
    if not all(map(_is_call, calls)):
        return ""
    return spell_calls((c["name"], c.get("arguments", c.get("parameters", {}))) for c in calls)


def _is_call(value: Any) -> bool:
    """An `id` or a `type` says nothing about a call, but in any other object it is content."""
    if not isinstance(value, Mapping):
        return False
    keys = value.keys() - {"id", "type"}
    return value.keys() == {"name"} or keys in ({"name", "arguments"}, {"name", "parameters"})


def _with_json_respelled(text: str) -> str:
    """For a family that writes the name and then the arguments, as `name<sep>{...}`."""
    start, end = text.find("{"), text.rfind("}") + 1
    arguments = read_json(text[start:end])
    return text[:start] + arguments + text[end:] if arguments else text


def _parse(text: str) -> Any:
    return json.loads(text, parse_float=_number, parse_constant=_number, object_pairs_hook=_object)


def _number(text: str) -> int | float:
    if not is_exact(text):
        raise _Inexact
    value = float(text)
    return int(Decimal(repr(value))) if value.is_integer() else value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise _Inexact
    return members


def _spelled(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # A lone surrogate stays an escape.
