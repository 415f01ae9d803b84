"""Read what early exits save and change on your traffic, or change the loop's settings live.

Exit codes: 0, every replica has the settings; 1, the server cannot be used; 2, the change is
invalid; 3, it is stored, but a replica has not applied it yet; 4, --if-version is out of date.
"""

import argparse
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deployments.adaptive.config import AdaptiveChange, AdaptiveSettings
from thinkserve.client.admin import REFUSED, AdminClient
from thinkserve.commands import audit_output
from thinkserve.commands.live_resource import add_actions, print_state, settings_given
from thinkserve.errors import UserError

_FIELDS = AdaptiveSettings.model_fields
_UNSET = ("", "null", "none", "unset")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    get, change = add_actions(parser, "Show the settings, the audit, and what to set next.")
    meaning = "Draw tokens saved against answers changed, over the thresholds, in this image."
    get.add_argument("--plot", type=Path, metavar="FILE.png", help=meaning)
    change.epilog = "The value `null` unsets a setting."
    for name, field in _FIELDS.items():
        bare = {"nargs": "?", "const": "true"} if field.annotation in (bool, bool | None) else {}
        more: dict[str, Any] = {"help": field.description, **bare}
        change.add_argument(f"--{name.replace('_', '-')}", **more)


def run(args: argparse.Namespace) -> int:
    with AdminClient(args.url) as admin:
        if args.action == "set":
            state = admin.set_adaptive(_change_from(args), args.if_version)
        elif args.action == "reset":
            state = admin.reset_adaptive(args.if_version)
        else:
            state = admin.get_adaptive()
    code = print_state(args, "adaptive_compute", state, lambda s: print(audit_output.as_text(s)))
    if args.action == "get" and args.plot:
        audit_output.save_plot(state, args.plot)
    return code


def _change_from(args: argparse.Namespace) -> dict[str, Any]:
    """The server takes only typed values, so the words are read as the settings' types here."""
    words = settings_given(args, _FIELDS)
    given = {name: None if word.lower() in _UNSET else word for name, word in words.items()}
    try:
        return AdaptiveChange.model_validate(given, strict=False).model_dump(exclude_unset=True)
    except ValidationError as error:
        name, reason = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
        if name not in _FIELDS:
            reason = f"it is not a live setting. Those are {', '.join(_FIELDS)}"
        raise UserError(f"{name}={words[name]!r}: {reason}.", REFUSED) from None
