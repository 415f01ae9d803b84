"""Handing over a live benchmark's result: a JSON file, a plot, and a table or JSON on stdout."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

from thinkserve.errors import UserError

VERSION = 1

Result = dict[str, Any]


def publish(
    args: argparse.Namespace,
    figures: Result,
    as_text: Callable[[Result], str],
    draw: Callable[[Any, Result], None],
) -> None:
    """`draw` is given matplotlib axes to draw on."""
    result = {"version": VERSION, "benchmark": args.benchmark, "source": "live", **figures}
    print(json.dumps(result) if args.json else as_text(result), flush=True)

    from matplotlib.figure import Figure  # Slow to import, and only needed here.

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    draw(axes, result)
    axes.title.set_wrap(True)  # A model's name can be long.
    stem = args.output / args.benchmark
    try:
        stem.with_suffix(".json").write_text(json.dumps(result, indent=2) + "\n")
        figure.savefig(stem.with_suffix(".png"), dpi=130)
    except OSError as error:
        raise UserError(f"cannot write to {args.output}: {error.strerror}") from None
    print(f"Wrote {stem}.json and {stem}.png", file=sys.stderr)


def table(rows: Sequence[dict[str, str]]) -> str:
    """Aligned plain text, which a narrow terminal or a log never cuts short."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([row.get(name, "") for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def with_interval(figures: Result, name: str, style: str) -> str:
    low, high = figures[f"{name}_95"]
    return f"{figures[name]:{style}} ({low:{style}} to {high:{style}})"


def error_bars(points: Sequence[Result], name: str, scale: float = 1) -> list[list[float]]:
    """How far each point's interval reaches below and above it."""
    return [[scale * abs(p[f"{name}_95"][side] - p[name]) for p in points] for side in (0, 1)]
