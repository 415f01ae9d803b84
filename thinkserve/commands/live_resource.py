"""The actions and flags that the commands for live resources have in common."""

import argparse
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import yaml

from thinkserve.client.admin import LAGGING, REFUSED, lagging_replicas
from thinkserve.client.connection import add_url_argument
from thinkserve.errors import UserError


def add_actions(
    parser: argparse.ArgumentParser, what_get_shows: str
) -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """Add `get`, `set` and `reset`, and return the first two."""
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    get = actions.add_parser("get", help=what_get_shows)
    change = actions.add_parser("set", help="Change some settings, all at once.")
    reset = actions.add_parser("reset", help="Go back to the starting values.")

    change.add_argument(
        "pairs", nargs="*", metavar="NAME=VALUE", help="Settings to change, instead of their flags."
    )
    for action in (change, reset):
        action.add_argument("--if-version", type=int, help="Act only if this version is current.")
    for action in (get, change, reset):
        add_url_argument(action)
        output = action.add_mutually_exclusive_group()
        output.add_argument("--json", action="store_true", help="Print the server's reply.")
        output.add_argument(
            "--yaml", action="store_true", help="Print settings for a Serve config's `args`."
        )
    return get, change


def settings_given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of the flags of `set`, and the text of its NAME=VALUE words."""
    change = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    for pair in args.pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"Expected NAME=VALUE, not {pair!r}.", REFUSED)
        change[name.replace("-", "_")] = value
    if not change:
        raise UserError(f"Nothing to set. The live settings are {', '.join(names)}.", REFUSED)
    return change


def print_state(
    args: argparse.Namespace,
    section: str,
    state: Mapping[str, Any],
    show: Callable[[Mapping[str, Any]], None],
) -> int:
    """Returns the exit code."""
    if args.json:
        print(json.dumps(state, indent=2))
    elif args.yaml:
        print(yaml.safe_dump({section: state["config"]}, sort_keys=False), end="")
    else:
        show(state)
    return LAGGING if lagging_replicas(state) or not state["replicas"] else 0
