"""A `--config` file, which holds options of `vllm serve` and our own settings side by side."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from deployments import yaml_file
from deployments.problems import Problems, not_a_setting
from deployments.settings import (
    MODELS,
    PREFILL_OPTIONS,
    SECTIONS,
    VLLM_SECTIONS,
    Written,
    declared_fields,
    model_names,
    prefill_names,
    section_and_key,
    vllm_options,
)
from deployments.settings.flag_names import flag_for
from deployments.yaml_file import Scalar, typed

Found = dict[str, tuple[Any, int]]

_OF_PREFILL = re.compile(r"^-*prefill[._-]engine[._-]")


def read(
    path: str, given: Iterable[str], problems: Problems
) -> tuple[Written, dict[str, Written] | None]:
    """The file's settings that those `given` do not override, and its `models`, if it has any."""
    if not path:
        raise ValueError("engine.config is blank: expected the path of a YAML file.")
    document = yaml_file.read(path)
    if "applications" in document:
        raise ValueError(f"{path} is a Serve config. Start it with `serve run {path}`.")
    if document.get(Scalar("kind")) == "RayService":
        raise ValueError(f"{path} is a RayService manifest, which only --dry-run takes.")
    beside = {key: value for key, value in document.items() if not model_names.is_of_models(key)}
    written = _settings_in(path, beside, given, problems)
    if len(beside) == len(document):
        return written, None
    sections: dict[str, dict[Scalar, Any]] = {}
    for key in (key for key in document if key not in beside):
        for name, part in _sections_in(path, key, document[key], problems):
            for twice in sections.setdefault(name, {}).keys() & part.keys():
                problems.add(f"{path}, line {key.line}: {MODELS}.{name}.{twice} is given twice.")
            sections[name] |= part
    found = {name: Problems() for name in sections}
    models = {name: _settings_in(path, sections[name], (), found[name], True) for name in sections}
    model_names.report(found, problems)
    return written, models


def _sections_in(
    path: str, key: Scalar, value: Any, problems: Problems
) -> Iterator[tuple[str, dict[Scalar, Any]]]:
    """Each model's name and its lines, in `models` or in one dotted key that begins so."""
    if key == MODELS and isinstance(value, dict):
        for name, own in value.items():
            if isinstance(own, dict) or _text(own) is None:
                yield str(name), own if isinstance(own, dict) else {}
            else:
                yield from _sections_in(path, _renamed(name, f"{MODELS}.{name}"), own, problems)
    elif both := model_names.split(key.removeprefix(f"{MODELS}.")):
        yield both[0], {_renamed(key, both[1]): value}
    elif key != MODELS and isinstance(value, dict):
        yield key.removeprefix(f"{MODELS}."), value
    elif key != MODELS or _text(value) is not None:
        problems.add(f"{path}, line {key.line}: {model_names.names_no_setting(key)}")


def _renamed(key: Scalar, text: str) -> Scalar:
    renamed = Scalar(text)
    renamed.line = key.line
    return renamed


def _settings_in(
    path: str,
    document: dict[Scalar, Any],
    given: Iterable[str],
    problems: Problems,
    is_of_a_model: bool = False,
) -> Written:
    """Under a model, `null` is kept as None, which unsets a default."""
    overrides = [_name_of(key) or key for key in given]
    found: Found = {}
    for key, written, line in _entries(document):
        section, option = _as_option(key)
        try:
            if is_of_a_model and model_names.is_of_models(key):
                found[MODELS] = written, line  # It is refused later, as in any other form.
                continue
            if (name := _name_of(key)) is None:
                raise ValueError(_unknown(key))
            if any(_is_within(name, other) for other in overrides):
                continue
            is_option = section_and_key(name)[0] in VLLM_SECTIONS
            value = _option(option, written) if is_option else _text(written)
            if is_of_a_model and _unsets(written, value):
                found.setdefault(name, (None, line))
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
    places = {name: f"{path}, line {line}: " for name, (_, line) in found.items()}
    return Written({name: value for name, (value, _) in found.items()}, places)


def _unsets(written: Any, value: Any) -> bool:
    """A blank may be a template's variable that was not set, and leaves the default alone."""
    return value is None and isinstance(written, Scalar) and written != ""


def _unknown(key: str) -> str:
    if (option := _as_option(key))[0] == PREFILL_OPTIONS:
        return not_a_setting(f"engine.{option[1]}", vllm_options.setting_names())
    return not_a_setting(key, [*dict(declared_fields()), MODELS, *vllm_options.setting_names()])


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
