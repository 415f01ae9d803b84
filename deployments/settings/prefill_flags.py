"""`--prefill-engine-*`, which is any flag of `vllm serve` for the prefill groups."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from deployments.problems import SettingsError
from deployments.settings import prefill_names, vllm_options

_FLAG = re.compile(r"--prefill[-_]engine[-_](([^=.]+)(.*))", re.DOTALL)


def take_from(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The prefill groups' options, which are unchecked, and the other words."""
    own, others, rest = [], [], list(words)
    while rest:
        if not (flag := _FLAG.fullmatch(word := rest.pop(0))):
            others.append(word)
            continue
        count = _values_of(flag[2], flag[3], rest)
        dashes = "-" if vllm_options.is_short_flag(flag[2]) else "--"
        own += [dashes + flag[1], *rest[:count]]
        del rest[:count]
    try:
        return vllm_options.from_command_line(own) if own else {}, others
    except SettingsError as error:
        raise SettingsError(*map(prefill_names.of_a_given_option, error.problems)) from None


def _values_of(name: str, tail: str, following: list[str]) -> int:
    """How many of the `following` words belong to the flag. The next may be the model."""
    action = vllm_options.action_of(name)
    if "=" in tail or (action and action.nargs == 0):
        return 0
    values = list(takewhile(lambda word: not re.match(r"-\D", word), following))
    return len(values) if action and action.nargs == "+" and not tail else min(len(values), 1)
