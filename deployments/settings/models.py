"""The `models` section: each served name has settings, over the defaults that stand beside it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import Field

from deployments.gateway.spec import SERVER_OPTIONS
from deployments.problems import Problems, SettingsError
from deployments.settings import (
    MODELS,
    VLLM_SECTIONS,
    Settings,
    Written,
    by_dotted_name,
    flattened,
    model_names,
    section_and_key,
    validated,
    with_its_file,
)

_ALIASES = "engine.served_model_name"


class ModelSettings(Settings):
    groups: int = Field(default=1, ge=0, le=1024)


class Server(NamedTuple):
    settings: Settings
    """With a `models` section, these are the defaults."""
    models: dict[str, Settings]
    """Each model's whole settings, by its name. Empty if there is no such section."""


def load_server(args: Mapping[str, Any], problems: Problems) -> Server:
    """A bad setting is added to `problems` and keeps its default."""
    beside, given = taken_apart(args, problems)
    defaults = with_its_file(flattened(beside, problems), problems)
    if given is None:
        return Server(validated(defaults, problems), {})
    settings = validated(defaults, problems, ModelSettings)
    names = _valid_names(list(given), problems)
    if len(names) > 1 and _ALIASES in defaults.values:
        problems.add(f"{_ALIASES} would name several models. Set {MODELS}.NAME.{_ALIASES}.")
        del defaults.values[_ALIASES]
    found = {name: Problems() for name in names}
    models = {name: _load_model(name, given[name], defaults, found[name]) for name in names}
    model_names.report(found, problems)
    return Server(settings, models)


def taken_apart(
    args: Mapping[str, Any], problems: Problems
) -> tuple[dict[str, Any], dict[str, dict[str, Any]] | None]:
    """What stands beside `models`, and each model's own settings by their dotted names."""
    beside = {key: value for key, value in args.items() if str(key).partition(".")[0] != MODELS}
    if len(beside) == len(args):
        return beside, None
    parts: dict[str, list[Mapping[str, Any]]] = {}
    for key in (key for key in args if key not in beside):
        for name, part in _parts_in(key, args[key], problems):
            parts.setdefault(name, []).append(part)
    found = {name: Problems() for name in parts}
    models = {name: by_dotted_name(parts[name], found[name]) for name in parts}
    model_names.report(found, problems)
    return beside, models


def _parts_in(key: str, value: Any, problems: Problems) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if key == MODELS and isinstance(value, Mapping):
        for name, own in value.items():
            if own is None or isinstance(own, Mapping):
                yield str(name), own or {}
            else:
                yield from _parts_in(f"{MODELS}.{name}", own, problems)
    elif key == MODELS:
        if value is not None:
            problems.add(f"{MODELS} maps each name to its settings: set {MODELS}.NAME.model.")
    elif both := model_names.split(dotted := key.removeprefix(f"{MODELS}.")):
        # A command line has only strings. Inside a JSON option, vLLM reads this one itself.
        unsets = value == "null" and "." not in section_and_key(both[1])[1]
        yield both[0], {both[1]: None if unsets else value}
    elif isinstance(value, Mapping):
        yield dotted, value
    else:
        problems.add(
            f"{key} names no setting of a model. Write {MODELS}.NAME.model, {MODELS}.NAME.groups "
            f"or {MODELS}.NAME.SECTION.KEY, with the options of `vllm serve` in the section engine."
        )


def _valid_names(names: list[str], problems: Problems) -> list[str]:
    """Raises `SettingsError` if there are none: further checks would concern the default model."""
    if len(names) > model_names.MOST_MODELS:
        problem = f"{MODELS} has {len(names)} models, and the limit is {model_names.MOST_MODELS}."
        raise SettingsError(*problems.found, problem)
    problems.add(*filter(None, map(model_names.why_not_a_name, names)))
    if not (valid := [name for name in names if not model_names.why_not_a_name(name)]):
        problems.refuse()
        raise SettingsError(f"{MODELS} is empty. Name a model in it, or leave it out.")
    return valid


def _load_model(
    name: str, given: dict[str, Any], defaults: Written, problems: Problems
) -> Settings:
    from deployments.settings import model_defaults, vllm_options  # These import vLLM.

    own = model_defaults.in_one_spelling(Written(given, {}))
    for key in list(own.values):
        if why := _why_not_under_a_model(key):
            problems.add(f"{own.places.get(key, '')}{MODELS}.{name}.{key} {why}")
            del own.values[key]
    written = model_defaults.merged(model_defaults.in_one_spelling(defaults), own)
    values = written.values
    model = values.get("model") or values.get("engine.model")
    if model is None:
        values["model"] = name
    elif "/" in name and model != name and not own.values.keys() & {"model", "engine.model"}:
        problems.add(f"model={model!r} is only the default, and the name is another's. Set it.")
    with suppress(SettingsError):  # A bad list of aliases is refused later, with the rest.
        aliases = vllm_options.parse({"served_model_name": values.get(_ALIASES) or None})
        values[_ALIASES] = list(dict.fromkeys([name, *(aliases.served_model_name or ())]))
    settings = validated(written, problems, ModelSettings)
    if settings.groups == 0 and settings.prefill.groups:
        problems.add("groups=0 cannot go with prefill groups. Set prefill.groups to 0 for it.")
    return settings


def _why_not_under_a_model(name: str) -> str | None:
    section, key = section_and_key(name)
    if name.partition(".")[0] == MODELS:
        return "cannot be set: a model has no models of its own."
    is_a_server_option = section in VLLM_SECTIONS and key.partition(".")[0] in SERVER_OPTIONS
    if is_a_server_option or "gateway" in (name, section):
        return f"concerns the whole server. Set it beside `{MODELS}`."
    return None
