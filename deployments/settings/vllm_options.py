"""Translate between `engine.*` settings and `vllm serve`'s command line, with vLLM's own parser."""

import argparse
import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from deployments.problems import SettingsError, not_a_setting

_BOOLEAN = TypeAdapter(bool)


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)

    def load_config_file(self, file_path: str) -> list[str]:
        return [f"--config={file_path}"]  # It may hold our settings too, so `load` reads it.


def _new_parser() -> FlexibleArgumentParser:
    return make_arg_parser(_Parser(add_help=False, allow_abbrev=False, exit_on_error=False))


parser = cache(_new_parser)


def parse(options: Mapping[str, Any]) -> argparse.Namespace:
    """What `vllm serve` would make of `options`."""
    # The parser's defaults are shared, and vLLM writes to them.
    return copy.deepcopy(_parse(parser(), command_line(options)))


def from_command_line(words: Sequence[str]) -> dict[str, Any]:
    """The options that a `vllm serve` command line sets. Their names and values are unchecked."""
    as_text = _new_parser()
    for action in as_text._actions:
        action.default, action.type, action.choices = argparse.SUPPRESS, None, None
    flags = [word.partition("=")[0].replace("_", "-") for word in words if word.startswith("-")]
    for flag in {flag.partition(".")[0] for flag in flags if flag.startswith("--")} - {"--"}:
        with suppress(argparse.ArgumentError):  # Declare unknown flags, to report them later.
            as_text.add_argument(flag, nargs="*", default=argparse.SUPPRESS)
    if words and re.fullmatch(r"-\D[^=]*\.[^=]*", words[-1]):  # vLLM would raise an IndexError.
        raise SettingsError(f"{words[-1]} needs a value.")
    options = to_jsonable_python(vars(_parse(as_text, words)))
    model = options.pop("model_tag", None)
    if model is not None and options.setdefault("model", model) != model:
        raise SettingsError("The model is named twice, alone and by --model. Give only one.")
    # vLLM joins dotted flags into one object. Kept apart, they add to a config file's dotted keys.
    for name in {action.dest for flag in flags if "." in flag and (action := action_of(flag))}:
        if isinstance(options.get(name), str):
            keys = json.loads(options.pop(name))
            options |= {f"{name}.{key}": json.dumps(value) for key, value in keys.items()}
    return options


def _parse(chosen: FlexibleArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    try:
        return chosen.parse_args(list(words))
    except Exception as error:  # Each option has its own converter, with its own type of error.
        action = action_of((getattr(error, "argument_name", None) or "").partition("/")[0])
        reason = " ".join(str(getattr(error, "message", error)).split())
        raise SettingsError(f"engine.{action.dest}: {reason}" if action else reason) from None


def action_of(key: str) -> argparse.Action | None:
    """The option that `key` names, as a long or a short flag, with its dashes or without."""
    bare, actions = _flag(key).lstrip("-"), parser()._option_string_actions
    return actions.get(f"--{bare}") or actions.get(f"-{bare}")


def is_short_flag(key: str) -> bool:
    return f"-{key}" in parser()._option_string_actions


def options_under(*titles: str) -> set[str]:
    """The options in these sections of `vllm serve --help`."""
    groups = [group for group in parser()._action_groups if group.title in titles]
    return {action.dest for group in groups for action in group._group_actions}


def setting_names() -> list[str]:
    return [f"engine.{action.dest}" for action in parser()._actions]


def normalized(key: str, value: Any) -> tuple[str, Any]:
    """The option under its own name. `disable-x: yes` becomes `enable_x` and False."""
    if (action := action_of(key)) is None:
        raise SettingsError(not_a_setting(f"engine.{key}", setting_names()))
    if action.nargs != 0 or value is None:
        return action.dest + "".join(key.partition(".")[1:]), value
    try:
        is_on = _BOOLEAN.validate_python(value)
    except ValidationError:
        raise SettingsError(f"engine.{key}: expected true or false, not {value!r}") from None
    return action.dest, is_on != (_flag(key) in getattr(action, "negative_option_strings", ()))


def by_option(options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each option alone, whole or as its dotted keys. Parsed so, every bad one is reported."""
    for option in dict.fromkeys(map(_flag, options)):
        yield {key: value for key, value in options.items() if _flag(key) == option}


def without(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` without the option `name`, whether that is given whole or as dotted keys."""
    return {key: value for key, value in options.items() if _flag(key) != _flag(name)}


def json_of(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that valid `options` set in the JSON option `name`, with none of its defaults."""
    keys = {key: value for key, value in options.items() if _flag(key) == _flag(name)}
    reader = _Parser(add_help=False, exit_on_error=False)
    reader.add_argument(_flag(name), dest="value", type=json.loads)
    value = _parse(reader, command_line(keys)).value
    return value if isinstance(value, dict) else {}


def overridden(options: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`options` with `changes`. A dotted key changes only that key of a JSON option."""
    result = dict(options)
    for keys in by_option(changes):
        name = next(iter(keys)).partition(".")[0]
        if name not in keys:
            keys = {name: _merged(json_of(name, options), json_of(name, keys))}
        result = without(name, result) | keys
    return result


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def command_line(options: Mapping[str, Any]) -> list[str]:
    """`options` as the arguments of `vllm serve`."""
    return [word for option in options.items() for word in _words(*normalized(*option))]


def _words(name: str, value: Any) -> list[str]:
    flag, action = _flag(name), action_of(name)
    if value is None or action is None:
        return []
    if action.nargs == 0 and not value:
        return [f"--no-{flag[2:]}"] if action_of(f"no_{name}") else []
    if value is True and action.nargs in (0, "?"):
        return [flag]
    if name == "device_ids" and isinstance(value, list | tuple):
        return [f"{flag}={','.join(map(str, value))}"]
    if "." in name or not takes_a_list(action):
        return [f"{flag}{''.join(name.partition('.')[1:])}={_text(value)}"]
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError):
            value = json.loads(value)
    items = list(map(_text, value if isinstance(value, list | tuple) else [value]))
    # A lone item is attached to its flag, so that it may start with a dash.
    is_spread = action.nargs == "+" and len(items) > 1
    return [flag, *items] if is_spread else [f"{flag}={item}" for item in items]


def takes_a_list(action: argparse.Action) -> bool:
    return action.nargs == "+" or isinstance(action, argparse._AppendAction)


def _flag(key: str) -> str:
    return "--" + key.partition(".")[0].lstrip("-").replace("_", "-")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
