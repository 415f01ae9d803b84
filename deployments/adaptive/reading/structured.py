"""Reading tool calls and JSON into one spelling, so that equal content gives equal text."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from cluster.messages import ToolDefaults

_CALL_MARKER = re.compile(r"[<\[][^<>\[\]\s]{0,8}tool.?call[^<>\[\]\s]{0,24}[>\]]", re.IGNORECASE)
_NAME = re.compile(r"[\w.-]+")
_OPENINGS = ("<", "[", "{")


class _Inexact(ValueError):
    """Python's value would not hold all that the JSON says."""


def may_open_a_call(reply: str) -> bool:
    """False as soon as the reply has begun with prose."""
    return reply.lstrip()[:1] in ("", *_OPENINGS)


def is_call_marker(token: str) -> bool:
    return bool(_CALL_MARKER.fullmatch(token.strip()))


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


def read_calls(reply: str, defaults: ToolDefaults | None = None) -> str:
    """The calls in `reply`, without the prose round them. Empty if it makes none.

    Most families write a call between markers such as `<tool_call>`. Under `tool_choice`, vLLM may
    force bare JSON. Calls that are JSON objects with a name are spelled as `spell_calls` does.
    """
    parts = _CALL_MARKER.split(reply)
    if len(parts) == 1:
        return _as_calls([reply], defaults) or read_json(reply)
    # Mistral's calls have no closing marker. In other families, prose may follow the last one.
    markers = _CALL_MARKER.findall(reply)
    is_closed = markers[-1] != markers[0]
    calls = [part.strip() for part in parts[1 : -1 if is_closed else None] if part.strip()]
    return _as_calls(calls, defaults) or "\n".join(_respelled(call, defaults) for call in calls)


def is_only_calls(reply: str) -> bool:
    """Whether `reply` is well-formed calls, with no prose round them."""
    before, *parts = map(str.strip, _CALL_MARKER.split(reply))
    if not parts:
        return bool(_as_calls([before], None))
    markers = _CALL_MARKER.findall(reply)
    after = parts.pop() if markers[-1] != markers[0] else ""
    calls = list(filter(None, parts))
    return bool(calls) and not (before or after) and all(map(_is_well_formed, calls))


def _is_well_formed(call: str) -> bool:
    """A call is a JSON object, a name and then its arguments in JSON, or a run of XML tags."""
    if call.startswith(("{", "[")):
        return bool(_as_calls([call], None))
    return call.endswith(">") or bool(read_json(call[call.find("{") : call.rfind("}") + 1]))


def spell_calls(calls: Iterable[tuple[str, Any]], defaults: ToolDefaults | None = None) -> str:
    """A JSON list of these names and arguments, less those at their defaults. Empty if none."""
    try:
        listed = [
            {"name": name, "arguments": _without_defaults(name, arguments, defaults)}
            for name, arguments in calls
        ]
        return read_json(json.dumps(listed)) if listed else ""
    except RecursionError:
        return ""


def _without_defaults(name: Any, arguments: Any, defaults: ToolDefaults | None) -> Any:
    own = defaults.get(name) if defaults and isinstance(name, str) else None
    if not (own and isinstance(arguments, Mapping)):
        return arguments
    return {k: v for k, v in arguments.items() if not (k in own and _is_same_value(v, own[k]))}


def _is_same_value(first: Any, second: Any) -> bool:
    """Python takes 1 for True, and JSON does not."""
    return first == second and read_json(json.dumps(first)) == read_json(json.dumps(second))


def _as_calls(texts: list[str], defaults: ToolDefaults | None) -> str:
    try:
        values = [_parse(text) for text in texts]
    except (ValueError, RecursionError):
        return ""
    calls = [call for value in values for call in (value if isinstance(value, list) else [value])]
    if not all(map(_is_call, calls)):
        return ""
    named = ((c["name"], c.get("arguments", c.get("parameters", {}))) for c in calls)
    return spell_calls(named, defaults)


def _is_call(value: Any) -> bool:
    """An `id` or a `type` says nothing about a call, but in any other object it is content."""
    if not isinstance(value, Mapping):
        return False
    keys = value.keys() - {"id", "type"}
    return value.keys() == {"name"} or keys in ({"name", "arguments"}, {"name", "parameters"})


def _respelled(text: str, defaults: ToolDefaults | None) -> str:
    """For a family that writes the name and then the arguments, as `name<sep>{...}`."""
    start, end = text.find("{"), text.rfind("}") + 1
    arguments = read_json(text[start:end])
    names = [word for word in _NAME.findall(text[:start]) if word in (defaults or ())]
    if arguments and len(names) == 1 and isinstance(given := read_arguments(arguments), dict):
        arguments = _spelled(_without_defaults(names[0], given, defaults))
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
