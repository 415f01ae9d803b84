"""Reading tool calls and JSON into one spelling, so that equal content gives equal text."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

_CALL_MARKER = re.compile(r"[<\[][^<>\[\]\s]{0,8}tool.?call[^<>\[\]\s]{0,24}[>\]]", re.IGNORECASE)
_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
_OPENINGS = ("<", "[", "{")


def may_open_a_call(reply: str) -> bool:
    """False as soon as the reply has begun with prose."""
    return reply.lstrip()[:1] in ("", *_OPENINGS)


def read_json(reply: str) -> str:
    """Empty unless all of `reply` is one JSON value."""
    try:
        return _spelled(json.loads(reply, parse_float=_number))
    except (ValueError, RecursionError):
        return ""


def read_calls(reply: str) -> str:
    """The calls in `reply`, without the prose round them. Empty if it makes none.

    Most families write a call between markers such as `<tool_call>`. Under `tool_choice`, vLLM may
    force bare JSON. Calls that are JSON objects with a name are spelled as `spell_calls` does.
    """
    parts = _CALL_MARKER.split(reply)
    if len(parts) == 1:
        return _as_calls([reply]) or read_json(reply)
    # Mistral's calls have no closing marker. In other families, prose may follow the last one.
    is_closed = len(set(_CALL_MARKER.findall(reply))) > 1
    calls = [part.strip() for part in parts[1 : -1 if is_closed else None] if part.strip()]
    return _as_calls(calls) or "\n".join(map(_with_json_respelled, calls))


def spell_calls(calls: Iterable[tuple[str, Any]]) -> str:
    """A JSON list of these names and arguments. Empty if there are none."""
    listed = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return read_json(json.dumps(listed)) if listed else ""


def _as_calls(texts: list[str]) -> str:
    values = [json.loads(read_json(text) or "null") for text in texts]
    calls = [call for value in values for call in (value if isinstance(value, list) else [value])]
    if not all(isinstance(c, Mapping) and {"name"} <= c.keys() <= _CALL_KEYS for c in calls):
        return ""
    return spell_calls((c["name"], c.get("arguments", c.get("parameters", {}))) for c in calls)


def _with_json_respelled(text: str) -> str:
    """For a family that writes the name and then the arguments, as `name<sep>{...}`."""
    start, end = text.find("{"), text.rfind("}") + 1
    arguments = read_json(text[start:end])
    return text[:start] + arguments + text[end:] if arguments else text


def _number(text: str) -> int | float:
    value = float(text)
    return int(value) if value.is_integer() else value


def _spelled(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)
