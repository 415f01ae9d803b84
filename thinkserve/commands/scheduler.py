"""Read, change or reset every engine's scheduler settings, while the server is running."""

import argparse
from collections.abc import Mapping
from typing import Any

from rich.text import Text

from scheduler_plugin.config import LiveConfig
from thinkserve.client.admin import REFUSED, lagging_replicas
from thinkserve.commands.live_resource import act, add_actions, print_state, settings_given
from thinkserve.errors import UserError
from thinkserve.reporting import console, table

_FIELDS = LiveConfig.model_fields
_NO_YAML = (
    "--yaml prints the `scheduler` section, whose sizes are for the groups that decode. "
    "Give prefill groups theirs under prefill.engine."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _, change = add_actions(parser, "Show the settings, and each replica's state.", by_role=True)
    for name, field in _FIELDS.items():
        kind: Any = field.annotation
        change.add_argument(f"--{name.replace('_', '-')}", type=kind, help=field.description)


def run(args: argparse.Namespace) -> int:
    if args.yaml and args.role == "prefill":
        raise UserError(_NO_YAML, REFUSED)
    resource = f"scheduler?role={args.role}" if args.role else "scheduler"
    state = act(args, resource, lambda: _change_from(args))
    return print_state(args, "scheduler", state, _show)


def _change_from(args: argparse.Namespace) -> dict[str, Any]:
    return {
        name: int(value) if str(value).removeprefix("-").isdecimal() else value
        for name, value in settings_given(args, _FIELDS).items()
    }


def _show(state: Mapping[str, Any]) -> None:
    bounds = state["bounds"]
    is_lowered = bounds != state["config"]
    headings = ("value", "operator's", "ceiling") if is_lowered else ("value", "ceiling")
    settings = table(f"Version {state['version']}, set by: {state['author']}", *headings)
    for name, value in state["config"].items():
        values = (value, bounds[name]) if is_lowered else (value,)
        settings.add_row(*_cells(name, *values, state["ceiling"].get(name, "")))

    replicas = table("replica", "group", "rank", "version", "running", "waiting", "state")
    lagging = lagging_replicas(state)
    for row in state["replicas"]:
        figures = (row[key] for key in ("id", "group", "rank", "version", "running", "waiting"))
        verdict = Text("lags", "yellow") if row in lagging else Text("applied", "green")
        replicas.add_row(*_cells(*figures), verdict)
    console.print(settings, replicas)


def _cells(*values: object) -> list[str]:
    return ["?" if value is None else str(value) for value in values]
