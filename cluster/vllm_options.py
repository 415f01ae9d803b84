"""Translate between `engine.*` settings and `vllm serve`'s command line, with vLLM's own parser."""

import argparse
import copy
import difflib
import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.exceptions import VLLMError
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ubatch.config import refuse

_COMMA_SEPARATED = ("device_ids",)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _RaisingParser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse calls this while it handles the error that knows the option.
        option, found, problem = message.removeprefix("argument ").partition(": ")
        if found and message.startswith("argument "):
            action = self._option_string_actions.get(option.split("/")[0])
            raise ValueError(f"engine.{action.dest if action else option}: {problem}")
        raise ValueError(f"engine: {message}")


@cache
def parser() -> FlexibleArgumentParser:
    return make_arg_parser(_RaisingParser(prog="thinkserve serve", add_help=False))


def parse(options: Mapping[str, Any]) -> argparse.Namespace:
    """What `vllm serve` would make of `options`. A `ValueError` names the one at fault."""
    try:
        args = parser().parse_args(command_line(options))
        validate_parsed_serve_args(args)
    except (TypeError, VLLMError) as error:
        raise ValueError(f"engine: {error}") from None
    return copy.deepcopy(args)  # The parser's defaults are shared, and vLLM writes to them.


def command_line(options: Mapping[str, Any]) -> list[str]:
    """`options` as the arguments of `vllm serve`."""
    return [word for name, value in options.items() for word in _words(name, value)]


def unreadable(options: Mapping[str, Any]) -> dict[str, str]:
    """For each option that vLLM does not know or whose value it cannot read, the reason."""
    by_option: dict[str, dict[str, Any]] = {}
    for name, value in options.items():  # The keys of one JSON option are read together.
        by_option.setdefault(name.partition(".")[0], {})[name] = value
    reasons = {}
    for option, values in by_option.items():
        try:
            parser().parse_args(command_line(values))
        except ValueError as error:
            reasons[option] = str(error)
    return reasons


def from_command_line(argv: Sequence[str], problems: list[str] | None = None) -> dict[str, Any]:
    """The options on a `vllm serve` command line. A bare word is the model.

    What cannot be read is added to `problems`, or raises a `ValueError` if that is not given.
    """
    options: dict[str, Any] = {}
    found: list[str] = [] if problems is None else problems
    words = list(argv)
    while words:
        try:
            _take_option(words, options)
        except ValueError as error:
            found.append(str(error))
            while words and not _is_flag(words[0]):  # These were its values.
                words.pop(0)
    if "config" in options:
        options = _from_file(options.pop("config"), found) | options
    if problems is None:
        refuse(found)
    return options


def _take_option(words: list[str], options: dict[str, Any]) -> None:
    word = words.pop(0)
    if not _is_flag(word):
        if "model" in options:
            raise ValueError(f"unexpected argument {word!r}")
        options["model"] = word
        return
    if word.startswith("-O") and word != "-O":
        word = f"--optimization-level={word[2:].lstrip('=')}"
    flag, has_value, value = word.partition("=")
    flag, dot, path = flag.partition(".")
    if has_value:
        words.insert(0, value)
    action = _action(flag)
    options[action.dest + dot + path] = _take_value(action, flag, words, bool(has_value))


def _from_file(path: str, problems: list[str]) -> dict[str, Any]:
    try:
        return from_command_line(parser().load_config_file(path))
    except Exception as error:
        problems += [f"--config {path}: {line}" for line in str(error).splitlines()]
        return {}


def _take_value(action: argparse.Action, flag: str, words: list[str], attached: bool) -> Any:
    if action.nargs == 0 and not attached:
        return not flag.replace("_", "-").startswith("--no-")
    values = [words.pop(0)] if attached else []
    many = action.nargs in ("+", "*")
    while words and not _is_flag(words[0]) and (many or not values):
        values.append(words.pop(0))
    if not values and action.nargs == "?":
        return action.const
    if not values:
        raise ValueError(f"{flag} needs a value")
    return values if many else values[0]


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not word.lstrip("-")[:1].isdigit()


def _action(flag: str) -> argparse.Action:
    actions = parser()._option_string_actions
    spelled = flag.replace("_", "-")
    if spelled in actions:
        return actions[spelled]
    name = flag.lstrip("-").replace("-", "_")
    close = difflib.get_close_matches(name, {action.dest for action in actions.values()}, n=1)
    hint = f" Did you mean engine.{close[0]}?" if close else ""
    raise ValueError(f"engine.{name} is not an option of `vllm serve`.{hint}")


def _words(name: str, value: Any) -> list[str]:
    option, dot, path = name.partition(".")
    flag = "--" + option.replace("_", "-")
    action = _action(flag)
    if value is None:
        return []
    if option in _COMMA_SEPARATED and isinstance(value, list | tuple):
        return [f"{flag}={','.join(map(str, value))}"]
    if action.nargs == 0:
        return _switch(name, flag, value)
    if action.nargs == "?" and value is action.const:
        return [flag]
    if action.nargs in ("+", "*") and not dot:
        items = _as_list(value)
        # A lone item is attached, so that one that starts with a dash is not read as a flag.
        return [f"{flag}={_text(items[0])}"] if len(items) == 1 else [flag, *map(_text, items)]
    return [f"{flag}{dot}{path}={_text(value)}"]


def _switch(name: str, flag: str, value: Any) -> list[str]:
    on = _BOOLEANS.get(str(value).lower())
    if on is None:
        raise ValueError(f"engine.{name}: expected true or false, not {value!r}")
    if on:
        return [flag]
    negated = f"--no-{flag[2:]}"
    return [negated] if negated in parser()._option_string_actions else []


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith("["):
        try:
            value = json.loads(value)
        except ValueError:
            return [value]
    return list(value) if isinstance(value, list | tuple) else [value]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
