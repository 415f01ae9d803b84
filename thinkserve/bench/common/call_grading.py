"""Grading tool calls against the accepted ones, in the Berkeley function-calling set's format."""

import json
import re
from typing import Any

_OPTIONAL = ""
"""Among an argument's accepted values, this means that it may be left out."""
_IGNORED_IN_TEXT = re.compile(r"[\s,./\-_*^]")
"""The set's own convention, kept so that scores can be compared with published ones."""


def is_accepted(answer: str, gold: str) -> bool:
    """`answer` is as `spell_calls` writes it. `gold` lists `{name: {argument: [values]}}`."""
    try:
        calls, expected = json.loads(answer), json.loads(gold)
        return len(calls) == len(expected) and _pair_up(calls, expected)
    except (ValueError, KeyError, TypeError, RecursionError):  # The answer is not a list of calls.
        return False


def _pair_up(calls: list[Any], expected: list[Any]) -> bool:
    """Whether each expected call has a call of its own, in any order."""
    unused = list(calls)
    for each in expected:
        fitting = [
            c for c in unused if c["name"] in each and _fits(c["arguments"], each[c["name"]])
        ]
        if not fitting:
            return False
        unused.remove(fitting[0])
    return True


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
    return isinstance(given, bool) == isinstance(accepted, bool) and bool(given == accepted)


def _bare(text: str) -> str:
    return _IGNORED_IN_TEXT.sub("", text).casefold()
