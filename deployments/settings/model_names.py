"""The names under `models`: where one ends in a dotted key, which collide, and whose a fault is."""

import argparse
import re
from collections.abc import Iterator, Mapping

from deployments.gateway.spec import SERVER_OPTIONS
from deployments.problems import Problems
from deployments.settings import MODELS, SECTIONS, Settings

MOST_MODELS = 64
LONGEST_NAME = 128

_ANY_SECTION = "|".join(each.replace("_", "[-_]") for each in (*SECTIONS, MODELS))
_ANY_OTHER = "|".join(each for each in Settings.model_fields if each not in SECTIONS)
_NAME_AND_KEY = re.compile(rf"(.*?)\.((?:{_ANY_SECTION})(?:\..*)?|{_ANY_OTHER})", re.DOTALL)
_PLACE = r"(?:.*?, line \d+: )?"
_BEGINS_WITH_A_SETTING = re.compile(
    rf"({_PLACE})((?:{_ANY_SECTION})\.\w|(?:{_ANY_OTHER})="
    r"|\S+ is (?:not a setting|a section|given twice))"
)
_OF_THE_SERVER = re.compile(
    rf"{_PLACE}(?:gateway\.|Cannot listen |engine\.(?:{'|'.join(SERVER_OPTIONS)})\b)"
)


def is_of_models(key: object) -> bool:
    return str(key).partition(".")[0] == MODELS


def names_no_setting(key: str) -> str:
    if key == MODELS:
        return f"{MODELS} maps each name to its settings: set {MODELS}.NAME.model."
    return (
        f"{key} names no setting of a model. Write {MODELS}.NAME.model, {MODELS}.NAME.groups or "
        f"{MODELS}.NAME.SECTION.KEY, with the options of `vllm serve` in the section engine."
    )


def split(dotted: str) -> tuple[str, str] | None:
    """The name and the key in `NAME.KEY`. A name ends at the first dot that a setting follows."""
    found = _NAME_AND_KEY.fullmatch(dotted)
    return (found[1], found[2]) if found else None


def why_not_a_name(name: str) -> str | None:
    if len(name) > LONGEST_NAME:
        return f"{MODELS}.{name[:32]}...: a name has at most {LONGEST_NAME} characters."
    if not name or not name.isprintable() or " " in name:
        return f"{MODELS}: {name!r} cannot be a name, as it is blank or has a space in it."
    if name in (*Settings.model_fields, MODELS):
        return f"{MODELS}.{name} is a setting, where a name belongs. Write {MODELS}.NAME.{name}."
    return None


def collisions(models: Mapping[str, argparse.Namespace]) -> Iterator[str]:
    """A request's `model` must choose one model. Each comes with its options of `vllm serve`."""
    owners = {name: (name, f"the name of {MODELS}.{name}") for name in models}
    for name, args in models.items():
        adapters = [each.name for each in args.lora_modules or ()]
        aliases = [each for each in args.served_model_name or () if each != name]
        for option, taken in (("served_model_name", aliases), ("lora_modules", adapters)):
            here = f"{MODELS}.{name}.engine.{option}"
            for each in taken:
                _, where = owners.setdefault(each, (name, f"in {here}"))
                if where != f"in {here}":
                    yield f"{here}: {each!r} is also {where}. A name must choose one model."


def report(found: Mapping[str, Problems], problems: Problems) -> None:
    """Add each model's problems under its name. One that concerns all of them is added once."""
    lists = [each.found for each in found.values()]
    for name, own in found.items():
        problems.engine_is_valid &= own.engine_is_valid
        for problem in own.found:
            is_of_all = all(problem in each for each in lists)
            if problem in problems.found or (is_of_all and _OF_THE_SERVER.match(problem)):
                problems.add(problem)
            elif is_of_all and len(lists) > 1:
                problems.add(f"In every model: {problem}")
            else:
                problems.add(of_model(name, problem))


def of_model(name: str, problem: str) -> str:
    if re.match(rf"{_PLACE}{MODELS}\.{re.escape(name)}\.", problem):
        return problem
    if found := _BEGINS_WITH_A_SETTING.match(problem):
        return f"{found[1]}{MODELS}.{name}.{problem[found.end(1) :]}"
    return f"{MODELS}.{name}: {problem}"
