"""All settings, read from `serve run`'s flat strings or a Serve config's nested values."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from cluster.config import ClusterSettings, PrefillSettings
from deployments.adaptive.config import AdaptiveSettings
from deployments.controller.autopilot.config import AutopilotSettings
from deployments.gateway.config import GatewaySettings
from deployments.problems import Problems, SettingsError, not_a_setting, reason_in
from scheduler_plugin.config import SchedulerReconfigure


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    model: str | None = Field(default=None, min_length=1)
    """A Hugging Face name or a folder. Unset: one that suits the machine."""

    device: Literal["auto", "cpu", "gpu"] = "auto"
    """What the engines run on. Only auto looks at the machine that builds the application."""

    groups: int = Field(default=1, ge=1, le=1024)
    """Data-parallel groups, or independent replicas of a dense model. Under `models`, 0 lets an
    idle model sleep."""

    engine: dict[str, Any] = {}
    """Any option of `vllm serve`."""

    scheduler: SchedulerReconfigure = SchedulerReconfigure()
    """The live scheduler values to start with. Unset: the engine's ceilings."""

    adaptive_compute: AdaptiveSettings = AdaptiveSettings()
    autopilot: AutopilotSettings = AutopilotSettings()
    cluster: ClusterSettings = ClusterSettings()
    prefill: PrefillSettings = PrefillSettings()
    gateway: GatewaySettings = GatewaySettings()


class Written(NamedTuple):
    """Settings by their dotted names, before they are checked."""

    values: dict[str, Any]
    places: dict[str, str]
    """How a refusal begins, for those that a file gave."""

    def without(self, names: Container[str]) -> "Written":
        kept = {name: value for name, value in self.values.items() if name not in names}
        return Written(kept, self.places)


MODELS = "models"
PREFILL_OPTIONS = "prefill.engine"
VLLM_SECTIONS = ("engine", PREFILL_OPTIONS)
"""The sections whose keys are options of `vllm serve`."""
SECTIONS = (
    *VLLM_SECTIONS,
    *("scheduler", "adaptive_compute", "autopilot", "cluster", "prefill", "gateway"),
)


def section_and_key(name: str) -> tuple[str, str]:
    """The section is "" for a name that is in none."""
    section = next((each for each in SECTIONS if name.startswith(f"{each}.")), "")
    return section, name.removeprefix(f"{section}.") if section else name


def declared_fields() -> Iterator[tuple[str, Any]]:
    """Each of our own settings, by its dotted name, with its pydantic field."""
    for name, field in Settings.model_fields.items():
        if name not in SECTIONS:
            yield name, field
        elif name != "engine":
            for inner_name, inner in type(field.default).model_fields.items():
                if inner_name != "engine":
                    yield f"{name}.{inner_name}", inner


def load(args: Mapping[str, Any]) -> Settings:
    """One model's settings. Keys may be dotted or nested, and override those in `engine.config`."""
    problems = Problems()
    written, models = with_its_file(flattened(args, problems), problems)
    if models is not None:
        problems.add(f"engine.config has a `{MODELS}` section, and this takes only one model.")
    settings = validated(written, problems)
    problems.refuse()
    return settings


def with_its_file(
    given: Mapping[str, Any], problems: Problems
) -> tuple[Written, dict[str, Written] | None]:
    """The settings that are `given`, over those in `engine.config`, and that file's `models`."""
    given = dict(given)
    if (path := given.pop("engine.config", None)) is None:
        return Written(given, {}), None
    from deployments.settings import config_file  # It imports vLLM, which takes seconds.

    try:
        (values, places), models = config_file.read(str(path), given, problems)
    except ValueError as error:
        # Further checks would concern the default model, and not the one that the file names.
        raise SettingsError(*problems.found, str(error)) from None
    return Written(values | given, places), models


def validated(written: Written, problems: Problems, kind: type[Settings] = Settings) -> Settings:
    """A bad setting is added to `problems` and keeps its default."""
    values, places = written
    problems.add(*_prefill_settings_with_no_groups(values))
    tree: dict[str, Any] = {}
    for name, value in values.items():
        section, key = section_and_key(name)
        if isinstance(value, bool) and section not in VLLM_SECTIONS:
            value = str(value).lower()  # pydantic would take `true` for the number 1.
        if name in SECTIONS:
            problems.add(f"{places.get(name, '')}{name} is a section: set {name}.KEY.")
        elif section == PREFILL_OPTIONS:
            tree.setdefault("prefill", {}).setdefault("engine", {})[key] = value
        elif section:
            tree.setdefault(section, {})[key] = value
        else:
            tree[name] = value
    while True:
        try:
            # The scheduler's fields are otherwise strict, as they are also an HTTP body.
            return kind.model_validate(tree, strict=False)
        except ValidationError as error:
            for details in error.errors():
                first, *inner = map(str, details["loc"])
                name = ".".join([first, *inner])
                problems.add(places.get(name, "") + _explain(name, details))
                (tree.get(first, {}) if inner else tree).pop(inner[0] if inner else first, None)


def flattened(args: Mapping[str, Any], problems: Problems) -> dict[str, Any]:
    """The settings that are not None, by their dotted names."""
    flat = by_dotted_name([args], problems)
    return {name: value for name, value in flat.items() if value is not None}


def by_dotted_name(parts: Iterable[Mapping[str, Any]], problems: Problems) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in (entry for part in parts for entry in _entries(part)):
        if name in flat:
            problems.add(f"{name} is given twice.")
        flat[name] = value
    return flat


def _entries(args: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in args.items():
        written = f"{prefix}{key}"
        # Further parts are keys inside one of vLLM's JSON options, and keep their spelling.
        ours = 3 if written.startswith(f"{PREFILL_OPTIONS}.") else 2
        parts = written.split(".", ours)
        name = ".".join([*(part.replace("-", "_") for part in parts[:ours]), *parts[ours:]])
        if name in SECTIONS and isinstance(value, Mapping):
            yield from _entries(value, f"{name}.")
        else:
            yield name, value


def _prefill_settings_with_no_groups(values: Mapping[str, Any]) -> Iterator[str]:
    """`prefill.groups=0` turns off the groups of a file, whose other settings may then stay."""
    if "prefill.groups" not in values:
        ours = [f"prefill.{name}" for name in PrefillSettings.model_fields]
        for name in values:
            if name in ours or section_and_key(name)[0] == PREFILL_OPTIONS:
                yield f"{name} needs prefill groups. Set prefill.groups too."
    elif str(values["prefill.groups"]) == "0" != str(values.get("prefill.max_groups", 0)):
        yield "prefill.max_groups cannot add the first group. Set prefill.groups to 1 or more."


def _explain(name: str, details: ErrorDetails) -> str:
    if details["type"] != "extra_forbidden":
        would_sleep = name == "groups" and str(details["input"]) == "0"
        advice = " Only a model under `models` can scale to zero." if would_sleep else ""
        return f"{name}={details['input']!r}: {reason_in(details)}.{advice}"
    advice = "" if "." in name else " Options of `vllm serve` go under `engine.`."
    return not_a_setting(name, [*dict(declared_fields()), MODELS]) + advice
