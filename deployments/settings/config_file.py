"""A `--config` file, which holds options of `vllm serve` and our own settings side by side."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from deployments import yaml_file
from deployments.problems import Problems, not_a_setting
from deployments.settings import (
    PREFILL_OPTIONS,
    SECTIONS,
    VLLM_SECTIONS,
    declared_fields,
    prefill_names,
    section_and_key,
    vllm_options,
)
from deployments.settings.flag_names import flag_for
from deployments.yaml_file import Scalar, typed

Found = dict[str, tuple[Any, int]]

_OF_PREFILL = re.compile(r"^-*prefill[._-]engine[._-]")


def read(path: str, given: Iterable[str], problems: Problems) -> Found:
    """The value and line of each setting in the file that those `given` do not override."""
    if not path:
        raise ValueError("engine.config is blank: expected the path of a YAML file.")
    document = yaml_file.read(path)
    if "applications" in document:
        raise ValueError(f"{path} is a Serve config. Start it with `serve run {path}`.")
    if document.get(Scalar("kind")) == "RayService":
        raise ValueError(f"{path} is a RayService manifest, which only --dry-run takes.")
    overrides = [_name_of(key) or key for key in given]
    found: Found = {}
    for key, written, line in _entries(document):
        section, option = _as_option(key)
        try:
            if (name := _name_of(key)) is None:
                raise ValueError(_unknown(key))
            if any(_is_within(name, other) for other in overrides):
                continue
            is_option = section_and_key(name)[0] in VLLM_SECTIONS
            value = _option(option, written) if is_option else _text(written)
            if value is None or value == found.get(name, [None])[0]:
                continue
            # Given both, vLLM would drop a whole JSON option in favour of one of its keys.
            for other, (_, first) in found.items():
                if _is_within(name, other) or _is_within(other, name):
                    raise ValueError(f"{key} is also set on line {first}.")
            found[name] = value, line
        except ValueError as error:
            problems.add_for_engine(f"{path}, line {line}: {_worded_for(section, error)}")
    for section in VLLM_SECTIONS:
        _drop_bad_values(path, section, found, problems)
    return found


def _unknown(key: str) -> str:
    if (option := _as_option(key))[0] == PREFILL_OPTIONS:
        return not_a_setting(f"engine.{option[1]}", vllm_options.setting_names())
    return not_a_setting(key, [*dict(declared_fields()), *vllm_options.setting_names()])


def _worded_for(section: str, error: ValueError) -> str:
    return prefill_names.of_a_given_option(str(error)) if section == PREFILL_OPTIONS else str(error)


def _drop_bad_values(path: str, section: str, found: Found, problems: Problems) -> None:
    names = [name for name in found if name.startswith(f"{section}.")]
    engine = {name.removeprefix(f"{section}."): found[name][0] for name in names}
    for keys in vllm_options.by_option(engine):
        try:
            vllm_options.parse(keys)
        except ValueError as error:
            lines = [found.pop(f"{section}.{key}")[1] for key in keys]
            problems.add_for_engine(f"{path}, line {lines[0]}: {_worded_for(section, error)}")


def _entries(document: dict[Scalar, Any], prefix: str = "") -> Iterator[tuple[str, Any, int]]:
    for key, value in document.items():
        if isinstance(value, dict) and (section := _name_of(prefix + key)) in SECTIONS:
            yield from _entries(value, f"{section}.")
        else:
            yield prefix + key, value, key.line


def _name_of(key: str) -> str | None:
    """The dotted name of the setting or section that `key` spells, if there is one."""
    for name in [*dict(declared_fields()), *SECTIONS]:
        if name != "model" and _plain(key) in (_plain(name), _plain(flag_for(name))):
            return name
    section, written = _as_option(key)
    option, dot, inner = written.partition(".")
    action = vllm_options.action_of(option)
    return f"{section}.{action.dest}{dot}{inner}" if action else None


def _as_option(key: str) -> tuple[str, str]:
    """The section and the option that `key` spells, if it is one of vLLM's."""
    if _OF_PREFILL.match(key):
        return PREFILL_OPTIONS, _OF_PREFILL.sub("", key)
    return "engine", key.removeprefix("engine.")


def _plain(key: str) -> str:
    return key.lstrip("-").replace("-", "_").replace(".", "_")


def _is_within(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.")


def _text(written: Any) -> Any:
    """A scalar's text, or a collection's typed values. None if it is blank."""
    value = typed(written)
    if all(item in (None, "") for item in (value if isinstance(value, list) else [value])):
        return None
    return str(written) if isinstance(written, Scalar) else value


def _option(key: str, written: Any) -> Any:
    """The value that `vllm serve` would take from this line of its own config file."""
    value, text = typed(written), _text(written)
    action: Any = vllm_options.action_of(key)
    if "." in key:
        return None if value in (None, "", []) else value
    if text is None:
        # A template whose variable was not set must not open the server to everyone.
        is_null = value is None and written != ""
        if action.dest == "api_key" and not is_null and not os.environ.get("VLLM_API_KEY"):
            raise ValueError("api-key is blank. Give a key, or remove the line to serve with none.")
        # Only for this option is None a choice that differs from the default.
        return (
            "None" if action.dest == "prefix_cache_retention_interval" and value is None else None
        )
    if action.dest == "config":
        raise ValueError("one config file cannot name another.")
    if action.nargs != 0 and value is False and text.lower() == "false":
        return None
    if action.nargs == "?" and value is True:
        return True
    if isinstance(written, list) and vllm_options.takes_a_list(action):
        text = [item for item in map(_text, written) if item is not None]
    elif isinstance(written, list) and len(written) == 1:
        # vLLM takes a list of one for its item, but a JSON list may be written as a list.
        if action.type is not json.loads or str(written[0]).startswith("["):
            text = _text(written[0])
    elif isinstance(written, list | dict) and action.type in (str, None):
        raise ValueError(f"{key} takes one value. Quote it if it has brackets.")
    return vllm_options.normalized(key, text)[1]
