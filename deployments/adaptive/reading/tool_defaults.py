"""The defaults of a request's tools. A call means the same with or without such an argument."""

from collections.abc import Mapping
from typing import Any

from cluster.messages import ToolDefaults

# A small body is read on the event loop, and what is found here travels with the request.
_MOST_TOOLS = 512
_MOST_ARGUMENTS = 4096
_MOST_ITEMS = 8
_LONGEST_TEXT = 256


def defaults_of(tools: Any) -> ToolDefaults:
    """Read the `tools` of a chat, Responses or Anthropic request, which may yet be invalid.

    A default that is left out here only makes calls count as different, which is the safe side.
    """
    found: dict[str, dict[str, Any]] = {}
    arguments_left = _MOST_ARGUMENTS
    for tool in tools[:_MOST_TOOLS] if isinstance(tools, list) else ():
        function = _object(_object(tool).get("function") or tool)
        schema = _object(function.get("parameters") or function.get("input_schema"))
        name, properties = function.get("name"), _object(schema.get("properties"))
        if isinstance(name, str) and len(properties) <= arguments_left:
            arguments_left -= len(properties)
            # Of two tools with one name, nobody knows which is called.
            found[name] = {} if name in found else _optional(properties, schema.get("required"))
    return {name: defaults for name, defaults in found.items() if defaults}


def _optional(properties: Mapping[str, Any], required: Any) -> dict[str, Any]:
    """A call that lacks a required argument is invalid, whatever default its schema names."""
    listed = required[: len(properties)] if isinstance(required, list) else ()
    needed = {name for name in listed if isinstance(name, str)}
    return {
        name: schema["default"]
        for name, schema in properties.items()
        if "default" in _object(schema) and name not in needed and _is_small(schema["default"])
    }


def _is_small(value: Any) -> bool:
    if not isinstance(value, list | dict):
        return _is_plain(value)
    items = value.values() if isinstance(value, dict) else value
    return len(value) <= _MOST_ITEMS and all(map(_is_plain, items))


def _is_plain(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= _LONGEST_TEXT
    return value is None or isinstance(value, int | float)


def _object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}
