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
    beside, given = _taken_apart(args, problems)
    defaults, in_file = with_its_file(flattened(beside, problems), problems)
    if given is None and in_file is None:
        return Server(validated(defaults, problems), {})
    given, in_file = given or {}, in_file or {}
    # One model's prefill groups are enough of a use for defaults that concern such groups.
    for_prefill = [name for name in defaults.values if name.startswith("prefill.")]
    settings = validated(defaults.without(for_prefill), problems, ModelSettings)
    names = _valid_names(list(in_file | given), problems)
    if len(names) > 1 and (shared := list(filter(_is_the_aliases, defaults.values))):
        place = defaults.places.get(shared[0], "")
        problems.add(f"{place}{_ALIASES} would name several models. Set {MODELS}.NAME.{_ALIASES}.")
        defaults = defaults.without(shared)
    found, written = {name: Problems() for name in names}, {}
    for name in names:
        layers = [in_file.get(name, Written({}, {})), *_layers_of(given.get(name, {}), found[name])]
        written[name] = _over_the_defaults(name, defaults, layers, found[name])
    if any("prefill.groups" in each.values for each in written.values()):
        for name in (name for name in names if "prefill.groups" not in written[name].values):
            written[name] = written[name].without(for_prefill)
    models = {name: _checked(written[name], found[name]) for name in names}
    model_names.report(found, problems)
    return Server(settings, models)


def _taken_apart(
    args: Mapping[str, Any], problems: Problems
) -> tuple[dict[str, Any], dict[str, dict[str, Any]] | None]:
    """What stands beside `models`, and each model's own settings by their dotted names."""
    beside = {key: value for key, value in args.items() if not model_names.is_of_models(key)}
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
    elif both := model_names.split(dotted := key.removeprefix(f"{MODELS}.")):
        # A command line has only strings. Inside a JSON option, vLLM reads this one itself.
        unsets = value == "null" and "." not in section_and_key(both[1])[1]
        yield both[0], {both[1]: None if unsets else value}
    elif isinstance(value, Mapping):
        yield dotted, value
    elif key != MODELS or value is not None:
        problems.add(model_names.names_no_setting(key))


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


def _is_the_aliases(name: str) -> bool:
    return name.replace("-", "_") == _ALIASES


def _layers_of(given: dict[str, Any], problems: Problems) -> list[Written]:
    """A model's own `engine.config` file, and then the settings that override it."""
    rest = Written(given, {}).without(["engine.config"])
    try:
        in_file, models = with_its_file({"engine.config": given.get("engine.config")}, problems)
    except SettingsError as error:
        problems.add_for_engine(*error.problems)
        return [rest]
    if models is not None:
        in_file.values[MODELS] = models
    return [in_file, rest]


def _over_the_defaults(
    name: str, defaults: Written, layers: list[Written], problems: Problems
) -> Written:
    from deployments.settings import model_defaults, vllm_options  # These import vLLM.

    written, own_keys = model_defaults.in_one_spelling(defaults), set[str]()
    for layer in map(model_defaults.in_one_spelling, layers):
        refused = {key: why for key in layer.values if (why := _why_not_under_a_model(key))}
        for key, why in refused.items():
            problems.add(f"{layer.places.get(key, '')}{MODELS}.{name}.{key} {why}")
        written = model_defaults.merged(written, layer.without(refused))
        own_keys.update(layer.values)
    values = written.values
    if (model := values.get("model", values.get("engine.model"))) is None:
        values["model"] = name
    elif "/" in name and model != name and own_keys.isdisjoint(model_defaults.THE_MODEL):
        # Clients would take these weights for those that have this name on the Hub.
        problems.add(f"This name would serve the default, model={model!r}. Set its own model.")
    with suppress(SettingsError):  # A bad list of aliases is refused later, with the rest.
        aliases = vllm_options.parse({"served_model_name": values.get(_ALIASES) or None})
        values[_ALIASES] = list(dict.fromkeys([name, *(aliases.served_model_name or ())]))
    return written


def _checked(written: Written, problems: Problems) -> Settings:
    settings = validated(written, problems, ModelSettings)
    if settings.groups == 0 and settings.prefill.groups:
        problems.add("groups=0 cannot go with prefill groups. Set its `prefill` to null.")
        return settings.model_copy(update={"groups": 1})
    return settings


def _why_not_under_a_model(name: str) -> str | None:
    section, key = section_and_key(name)
    if model_names.is_of_models(name):
        return "cannot be set: a model has no models of its own."
    is_a_server_option = section in VLLM_SECTIONS and key.partition(".")[0] in SERVER_OPTIONS
    if is_a_server_option or "gateway" in (name, section):
        return f"concerns the whole server. Set it beside `{MODELS}`."
    return None
