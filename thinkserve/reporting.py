"""What commands that measure have in common: progress on stderr, tables, and result files."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from thinkserve import flag_types
from thinkserve.errors import UserError

Result = dict[str, Any]

RESULT_VERSION = 1
"""The `version` field of a result. It rises when a field changes its meaning or goes."""


def add_output_arguments(parser: argparse.ArgumentParser, default: str | None = "results") -> None:
    parser.add_argument(
        "--output",
        type=Path,
        default=default,
        metavar="FOLDER",
        help="Write the result and its plot there." + (f" Default: {default}." if default else ""),
    )
    parser.add_argument("--json", action="store_true", help="Print only the result, as JSON.")


def add_repeats_argument(parser: argparse.ArgumentParser) -> None:
    meaning = "Times each figure is measured; the median is shown. Default: 5."
    parser.add_argument("--repeats", type=flag_types.count, default=5, help=meaning)


def make_folder(folder: Path | None) -> None:
    """Call it before measuring, so that a bad path does not cost the measurements."""
    try:
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None


def progress_bar() -> Progress:
    console = Console(stderr=True)
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(
        *columns,
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def table(*headings: str, title: str | None = None) -> Table:
    figures = Table(
        box=box.SIMPLE_HEAD, title=title, title_justify="left", collapse_padding=True, padding=0
    )
    for heading in headings:
        figures.add_column(heading, justify="right", overflow="fold")
    return figures


def publish(
    name: str,
    result: Result,
    args: argparse.Namespace,
    show: Callable[[Result, Console], None],
    plot: Callable[[Result, Any], None],
) -> None:
    """Print `result`, and write NAME.json and NAME.png. `plot` draws on a matplotlib figure."""
    text = json.dumps({"version": RESULT_VERSION, **result}, indent=2)
    if args.json:
        print(text)
    else:
        show(result, Console(markup=False, highlight=False))
    if args.output is None:
        return

    from matplotlib.figure import Figure  # Slow to import.

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    plot(result, figure)
    try:
        (args.output / f"{name}.json").write_text(text + "\n")
        figure.savefig(args.output / f"{name}.png", dpi=130)
    except OSError as error:
        raise UserError(f"Cannot write to {args.output}: {error.strerror}.") from None
    Console(stderr=True).out(f"Wrote {args.output / name}.json and .png", highlight=False)
