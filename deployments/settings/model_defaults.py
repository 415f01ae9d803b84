"""Lay one model's own settings over the defaults that stand beside `models`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from deployments.problems import SettingsError
from deployments.settings import VLLM_SECTIONS, Written, section_and_key, vllm_options

THE_MODEL = ("model", "engine.model")


def in_one_spelling(written: Written) -> Written:
    """vLLM has several flags for some options, and only equal names can override each other."""
    values, places = {}, {}
    for name, value in written.values.items():
        section, key = section_and_key(name)
        if section in VLLM_SECTIONS:
            with suppress(SettingsError):  # It is refused later, with the rest.
                key, value = vllm_options.normalized(key, value)
        spelled = f"{section}.{key}" if section else name
        values[spelled] = value
        if name in written.places:
            places[spelled] = written.places[name]
    return Written(values, places)


def merged(defaults: Written, own: Written) -> Written:
    """Both are in one spelling. None in `own` unsets a default, or a whole section of them."""
    values = dict(defaults.values)
    if any(name in own.values for name in THE_MODEL):
        values = {name: value for name, value in values.items() if name not in THE_MODEL}
    for name in own.values:
        values = {other: value for other, value in values.items() if not _is_within(other, name)}
    places = {name: place for name, place in defaults.places.items() if name in values}
    for name, value in own.values.items():
        whole = next((other for other in values if _is_within(name, other)), None)
        if whole and whole not in own.values and section_and_key(whole)[0] in VLLM_SECTIONS:
            with suppress(SettingsError):
                values = _with_a_key_changed(values, name, value)
                continue
        if value is not None:
            values[name] = value
    return Written(values, places | own.places)


def _is_within(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.")


def _with_a_key_changed(values: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """Given a JSON option both whole and by a dotted key, vLLM would keep only the key."""
    section, key = section_and_key(name)
    option, *path = key.split(".")
    whole = f"{section}.{option}"
    parts = {section_and_key(each)[1]: values[each] for each in values if _is_within(each, whole)}
    if value is None:
        changed = _without(vllm_options.json_of(option, parts), path)
    else:
        changed = vllm_options.overridden(parts, {key: value})[option]
    return {each: values[each] for each in values if not _is_within(each, whole)} | {whole: changed}


def _without(tree: Any, path: list[str]) -> Any:
    if not (isinstance(tree, dict) and path[0] in tree):
        return tree
    if len(path) == 1:
        return {key: value for key, value in tree.items() if key != path[0]}
    return tree | {path[0]: _without(tree[path[0]], path[1:])}
