"""The arms of a benchmark, which are the settings that it compares on the same problems.

An arm is early exit off, early exit at one effort, or a fixed thinking budget.
"""

import argparse
import secrets
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self, get_args

from cluster.messages import AnswerKind
from deployments.adaptive.presets import Effort
from thinkserve.client.openai_api import Reply
from thinkserve.client.openai_client import Client
from thinkserve.errors import UserError
from thinkserve.flag_types import flag_adder, json_object

OFF = "off"
EFFORTS = get_args(Effort)


@dataclass(frozen=True, slots=True)
class Arm:
    name: str
    fields: Mapping[str, Any]
    """The fields that the arm adds to each request."""
    matches: str | None = None
    """For `budget:EFFORT`, the effort. The budget is chosen to spend as many tokens as it did."""

    @property
    def budget(self) -> int | None:
        return self.fields.get("thinking_token_budget")

    @property
    def votes(self) -> int:
        """The most samples that it asks the server to draw for a request."""
        return (self.fields.get("adaptive_compute") or {}).get("votes") or 1

    def with_budget(self, budget: int) -> Self:
        return replace(self, fields={**self.fields, "thinking_token_budget": budget})

    def stating(self, kind: AnswerKind | None) -> Self:
        """This arm with `kind` added to its requests, unless it already states one."""
        own = self.fields["adaptive_compute"]
        if not (kind and own):
            return self
        return replace(self, fields={**self.fields, "adaptive_compute": {"kind": kind, **own}})

    def cold_fields(self) -> dict[str, Any]:
        """`fields` with a new cache salt, so that nothing cached by earlier requests is reused."""
        return {**self.fields, "cache_salt": secrets.token_hex(16)}


def add_arm_arguments(
    parser: argparse.ArgumentParser, default: str | None, budgets: str, unset: str = ""
) -> None:
    add = flag_adder(parser)
    choices = f"off, {', '.join(EFFORTS)}, {budgets}"
    add("--arms", f"The settings to compare, with commas. Any of {choices}.", str, default, unset)
    meaning = 'More `adaptive_compute` fields for the effort arms, such as {"method": "agreement"}.'
    add("--adaptive-compute", meaning, json_object, {}, unset="none")


def parse_arms(text: str, adaptive_compute: Mapping[str, Any]) -> list[Arm]:
    """The arms in running order: `off` first, and last the budgets that depend on other arms."""
    if "effort" in adaptive_compute:
        raise UserError("--adaptive-compute: choose the effort with --arms")
    names = [name.strip() for name in text.split(",")]
    if "budget" in names:
        efforts = [name for name in names if name in EFFORTS]
        if not efforts:
            raise UserError("--arms: budget needs an effort to match, or give budget:TOKENS")
        names = [name for name in names if name != "budget"] + [f"budget:{e}" for e in efforts]
    arms = [_arm(name, adaptive_compute) for name in dict.fromkeys(names)]
    for arm in arms:
        if arm.matches and not {OFF, arm.matches} <= set(names):
            raise UserError(f"--arms: {arm.name} needs the arms off and {arm.matches}")
    return sorted(arms, key=lambda arm: (arm.name != OFF, arm.matches is not None))


async def try_out(client: Client, arms: Sequence[Arm], request: Mapping[str, Any]) -> list[Reply]:
    """Ask for one token in each arm, so that a bad option fails now and not hours into the run.

    This also warms up the server.
    """
    replies = []
    for arm in arms:
        try:
            replies.append(await client.chat({**request, **arm.fields, "max_tokens": 1}))
        except UserError as error:
            raise UserError(f"arm {arm.name}: {error}") from None
    return replies


def equal_budget(full_runs: Sequence[Reply], tokens: int, max_tokens: int | None) -> int:
    """The smallest thinking budget under which `full_runs` would spend at least `tokens`."""
    if not any(run.thinking_tokens for run in full_runs):
        raise UserError(
            "A budget cannot be matched, as the server reported no thinking tokens. Start it with "
            "--enable-adaptive-compute or --reasoning-parser, or leave `budget` out of --arms."
        )
    answers = [run.tokens - run.thinking_tokens for run in full_runs]
    # A run that was cut off while thinking shows no answer, but would write one under a budget.
    usual_answer = fmean([length for length in answers if length] or [0])

    def spent(budget: int) -> float:
        lengths = (
            run.tokens if run.thinking_tokens <= budget else budget + (answer or usual_answer)
            for run, answer in zip(full_runs, answers, strict=True)
        )
        return sum(min(length, max_tokens or length) for length in lengths)

    budgets = range(max(run.thinking_tokens for run in full_runs))
    return bisect_left(budgets, float(tokens), key=spent)


def _arm(name: str, adaptive_compute: Mapping[str, Any]) -> Arm:
    plain = Arm(name, {"adaptive_compute": False})
    kind, _, size = name.partition(":")
    if name == OFF:
        return plain
    if name in EFFORTS:
        return Arm(name, {"adaptive_compute": {**adaptive_compute, "effort": name}})
    if kind == "budget" and size.isdecimal():
        return plain.with_budget(int(size))
    if kind == "budget" and size in EFFORTS:
        return replace(plain.with_budget(0), matches=size)  # The budget is set after that effort.
    raise UserError(
        f"--arms: {name!r} is not off, {', '.join(EFFORTS)}, budget, budget:EFFORT or budget:TOKENS"
    )
