"""The actions and flags that the commands for live resources have in common."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from thinkserve.client.admin import LAGGING, REFUSED, AdminClient, lagging_replicas
from thinkserve.client.connection import add_model_argument, add_url_argument
from thinkserve.client.live_settings import split_pair
from thinkserve.errors import UserError

_UNSET = ("", "null", "none", "unset")
_EXIT_CODES = """Exit codes: 0, every replica has the settings; 1, the server cannot be used; 2, the
change is invalid; 3, it is stored, but a replica has not applied it yet; 4, --if-version is out of
date."""


def add_actions(
    parser: argparse.ArgumentParser, what_get_shows: str, by_role: bool = False
) -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """Add `get`, `set` and `reset`, and return the first two."""
    parser.epilog = _EXIT_CODES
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
        if by_role:
            action.add_argument(
                "--role", choices=("decode", "prefill"), help="With prefill groups: whose settings."
            )
        add_url_argument(action)
        add_model_argument(action)
        output = action.add_mutually_exclusive_group()
        output.add_argument("--json", action="store_true", help="Print the server's reply.")
        output.add_argument(
            "--yaml", action="store_true", help="Print settings for a Serve config's `args`."
        )
    return get, change


def add_flags(change: argparse.ArgumentParser, settings: type[BaseModel]) -> None:
    """A flag for each setting, for `typed_change` to read."""
    change.epilog = "The value `null` unsets a setting."
    for name, field in settings.model_fields.items():
        bare = {"nargs": "?", "const": "true"} if field.annotation in (bool, bool | None) else {}
        more: dict[str, Any] = {"help": field.description, **bare}
        change.add_argument(f"--{name.replace('_', '-')}", **more)


def act(
    args: argparse.Namespace, resource: str, read_change: Callable[[], Mapping[str, Any]]
) -> dict[str, Any]:
    """Carry out the action, and return the server's reply."""
    with AdminClient(args.url, model=args.model) as admin:
        if args.action == "set":
            return admin.set(resource, read_change(), args.if_version)
        if args.action == "reset":
            return admin.reset(resource, args.if_version)
        return admin.get(resource)


def typed_change(args: argparse.Namespace, body: type[BaseModel]) -> dict[str, Any]:
    """The settings given to `set`, converted from text to the types that the server requires."""
    words = settings_given(args, body.model_fields)
    given = {name: None if word.lower() in _UNSET else word for name, word in words.items()}
    try:
        return body.model_validate(given, strict=False).model_dump(exclude_unset=True)
    except ValidationError as error:
        name, reason = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
        if name not in body.model_fields:
            reason = f"it is not a live setting. Those are {', '.join(body.model_fields)}"
        raise UserError(f"{name}={words[name]!r}: {reason}.", REFUSED) from None


def settings_given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of the flags of `set`, and the text of its NAME=VALUE words."""
    change = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    change |= dict(split_pair(word, "NAME=VALUE") for word in args.pairs)
    if not change:
        raise UserError(f"Nothing to set. The live settings are {', '.join(names)}.", REFUSED)
    return change


def print_state(
    args: argparse.Namespace,
    section: str,
    state: Mapping[str, Any],
    show: Callable[[Mapping[str, Any]], None],
) -> int:
    """Print the server's reply in the format asked for, and return the exit code."""
    if args.json:
        print(json.dumps(state, indent=2))
    elif args.yaml:
        operators = state.get("bounds", state["config"])
        print(yaml.safe_dump({section: operators}, sort_keys=False), end="")
    else:
        show(state)
    for dropped in state["dropped"]:
        print(dropped["message"], file=sys.stderr if args.json or args.yaml else sys.stdout)
    return LAGGING if lagging_replicas(state) or not state["replicas"] else 0
