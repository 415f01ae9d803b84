"""Decide at start-up how the loop will find a model's thinking, or why it cannot."""

import argparse
from dataclasses import dataclass, field
from typing import Any

from deployments.adaptive.models import reasoning_parser_for


@dataclass(frozen=True)
class Thinking:
    options: dict[str, Any] = field(default_factory=dict)
    """Engine options to lay over the user's."""
    parser: str | None = None
    markers: tuple[str, str] | None = None
    """What opens the thinking, and what closes it."""
    why_off: str = ""
    """Empty if the loop can run. Otherwise it says why not, and what to set."""


def plan_thinking(args: argparse.Namespace, loop_is_on: bool) -> Thinking:
    """`args` is the parsed command line of `vllm serve`."""
    markers = ("<think>", "</think>")
    if named := args.reasoning_parser or args.structured_outputs_config.reasoning_parser:
        return Thinking({}, named, markers)
    if (parser := reasoning_parser_for(args.tokenizer or args.model, args.revision)) is None:
        return Thinking(
            why_off=f"Adaptive compute will not run, because {args.model} has no known thinking "
            "markers. If the model thinks, set engine.reasoning_parser."
        )
    if loop_is_on:
        return Thinking({"reasoning_parser": parser}, parser, markers)
    if args.reasoning_config is not None:
        return Thinking({}, parser, markers)
    # Markers alone: a request may ask for the loop, and responses stay those of `vllm serve`.
    return Thinking({"reasoning_config": {"reasoning_parser": parser}}, parser, markers)
