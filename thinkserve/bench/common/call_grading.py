"""Grading tool calls against the accepted ones, in the Berkeley function-calling set's format."""

import json
import re
from typing import Any

_OPTIONAL = ""
"""Among an argument's accepted values, this means that it may be left out."""
_IGNORED_IN_TEXT = re.compile(r"[\s,./\-_*^]")


def is_accepted(answer: str, gold: str) -> bool:
    """`answer` is as `spell_calls` writes it. `gold` lists `{name: {argument: [values]}}`."""
    try:
        calls, expected = json.loads(answer), json.loads(gold)
        return len(calls) == len(expected) and all(
            any(_fits(call["arguments"], each.get(call["name"])) for call in calls)
            for each in expected
        )
    except (ValueError, KeyError, TypeError):  # The answer is not a list of calls.
        return False


def _fits(given: Any, accepted: Any) -> bool:
    if isinstance(accepted, dict):
        return (
            isinstance(given, dict)
            and given.keys() <= accepted.keys()
            and all(
                any(_fits(given[name], value) for value in values)
                if name in given
                else _OPTIONAL in values
                for name, values in accepted.items()
            )
        )
    if isinstance(accepted, list):
        is_as_long = isinstance(given, list) and len(given) == len(accepted)
        return is_as_long and all(map(_fits, given, accepted))
    if isinstance(accepted, str) and isinstance(given, str):
        return _bare(given) == _bare(accepted)
    return bool(given == accepted)


def _bare(text: str) -> str:
    return _IGNORED_IN_TEXT.sub("", text).casefold()
