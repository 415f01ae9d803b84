"""Read, change or reset every engine's scheduler settings, while the server is running.

Exit codes: 0, every replica has the settings; 1, the server cannot be used; 2, the change is
invalid; 3, it is stored, but a replica has not applied it yet; 4, --if-version is out of date.
"""

import argparse
import json
from collections.abc import Mapping
from typing import Any

import yaml
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from scheduler_plugin.config import LiveConfig
from thinkserve.client.admin import LAGGING, REFUSED, AdminClient, lagging_replicas
from thinkserve.client.connection import add_url_argument
from thinkserve.errors import UserError

_FIELDS = LiveConfig.model_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    get = actions.add_parser("get", help="Show the settings, and each replica's state.")
    change = actions.add_parser("set", help="Change some settings, all at once.")
    reset = actions.add_parser("reset", help="Go back to the starting values.")

    change.add_argument(
        "pairs", nargs="*", metavar="NAME=VALUE", help="Settings to change, instead of their flags."
    )
    for name, field in _FIELDS.items():
        kind: Any = field.annotation
        change.add_argument(f"--{name.replace('_', '-')}", type=kind, help=field.description)
    for action in (change, reset):
        action.add_argument("--if-version", type=int, help="Act only if this version is current.")
    for action in (get, change, reset):
        add_url_argument(action)
        output = action.add_mutually_exclusive_group()
        output.add_argument("--json", action="store_true", help="Print the server's reply.")
        output.add_argument(
            "--yaml", action="store_true", help="Print settings for a Serve config's `args`."
        )


def run(args: argparse.Namespace) -> int:
    with AdminClient(args.url) as admin:
        if args.action == "set":
            state = admin.set_scheduler(_change_from(args), args.if_version)
        elif args.action == "reset":
            state = admin.reset_scheduler(args.if_version)
        else:
            state = admin.get_scheduler()

    if args.json:
        print(json.dumps(state, indent=2))
    elif args.yaml:
        print(yaml.safe_dump({"scheduler": state["config"]}, sort_keys=False), end="")
    else:
        _show(state)
    return LAGGING if lagging_replicas(state) or not state["replicas"] else 0


def _change_from(args: argparse.Namespace) -> dict[str, Any]:
    change = {name: getattr(args, name) for name in _FIELDS if getattr(args, name) is not None}
    for pair in args.pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"Expected NAME=VALUE, not {pair!r}.", REFUSED)
        is_number = value.removeprefix("-").isdecimal()
        change[name.replace("-", "_")] = int(value) if is_number else value
    if not change:
        raise UserError(f"Nothing to set. The live settings are {', '.join(_FIELDS)}.", REFUSED)
    return change


def _show(state: Mapping[str, Any]) -> None:
    settings = _table(f"Version {state['version']}", "value", "ceiling")
    for name, value in state["config"].items():
        settings.add_row(*_cells(name, value, state["ceiling"].get(name, "")))

    replicas = _table("replica", "group", "rank", "version", "running", "waiting", "state")
    lagging = lagging_replicas(state)
    for row in state["replicas"]:
        figures = (row[key] for key in ("id", "group", "rank", "version", "running", "waiting"))
        verdict = Text("lags", "yellow") if row in lagging else Text("applied", "green")
        replicas.add_row(*_cells(*figures), verdict)
    Console().print(settings, replicas)


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for heading in others:
        table.add_column(heading, justify="right")
    return table


def _cells(*values: object) -> list[Text]:
    """As `Text`, so that nothing the server says is read as markup."""
    return [Text("?" if value is None else str(value)) for value in values]
