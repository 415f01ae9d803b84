"""Showing the result of `bench votes`."""

from pathlib import Path
from typing import Any

from thinkserve.bench.common.publishing import table, with_interval
from thinkserve.reporting import Result

_AGAINST_MAJORITY = (
    ("tokens_ratio", "tokens", ".2f"),
    ("latency_ratio", "latency", ".2f"),
    ("accuracy_points", "points", "+.1f"),
    ("changed", "answers changed", ".1%"),
)
_AGAINST_SINGLE = (
    ("tokens_over_single", "tokens", ".2f"),
    ("points_over_single", "points", "+.1f"),
)
_ACCURACIES = (
    ("single_accuracy", "one full run", ".1%"),
    ("majority_accuracy", "plain majority", ".1%"),
    ("accuracy", "vote", ".1%"),
)


def show(result: Result) -> None:
    tables = (
        ("Accuracy", _ACCURACIES),
        (f"The vote against the plain majority of {result['votes']}", _AGAINST_MAJORITY),
        ("The vote against one full run", _AGAINST_SINGLE),
    )
    parts = [f"{_title(result)}. Brackets hold 95% intervals over problems."]
    for heading, columns in tables:
        if known := [column for column in columns if column[0] in result]:
            parts.append(f"{heading}:\n{table(_rows(result, known))}")
    parts.append(f"A vote started {result['started']:.1f} samples on average.{_exit_note(result)}")
    print("\n\n".join(parts))


def draw(axes: Any, result: Result) -> None:
    """Plot accuracy against tokens for each size of vote. Without gold answers, plot latency."""
    points = result["sweep"]
    sizes = [point["votes"] for point in points]
    spent = [point["tokens_over_single"] for point in points]
    if "accuracy" in result:
        label = "Accuracy (%)"
        ours, plain = ([100 * p[key] for p in points] for key in ("accuracy", "majority_accuracy"))
    else:
        label = "Answers that are the plain majority's (%)"
        ours, plain = [100 * (1 - point["changed"]) for point in points], [100] * len(points)
    for name, tokens, values, marker, offset in (
        (f"Vote by {result['vote_rule']}", spent, ours, "o", (-8, 6)),
        ("Plain majority", sizes, plain, "s", (8, -12)),
    ):
        (line,) = axes.plot(tokens, values, marker=marker, fillstyle="none", label=name)
        style = {"textcoords": "offset points", "ha": "center", "color": line.get_color()}
        for size, *place in zip(sizes, tokens, values, strict=True):
            axes.annotate(str(size), place, offset, **style)
    axes.set(
        title=_title(result),
        xlabel="Tokens, over those of one full run. Labels give the size of the vote",
        ylabel=label,
    )
    axes.margins(0.08)
    axes.legend(loc="lower right")


def _title(result: Result) -> str:
    files = result["files"]
    source = _name(files[0]) if len(files) == 1 else f"{len(files)} files"
    problems = sum(each["problems"] for each in files)
    return f"Votes of up to {result['votes']} on {problems:,} problems of {source}, replayed"


def _name(file: Result) -> str:
    return Path(file["file"]).name.removesuffix(".gz").removesuffix(".jsonl")


def _rows(result: Result, columns: list[tuple[str, str, str]]) -> list[dict[str, str]]:
    files = result["files"]
    are_distinct = len(set(map(_name, files))) == len(files)
    rows = [
        {"file": _name(file) if are_distinct else file["file"]}
        | {heading: with_interval(file, key, style) for key, heading, style in columns}
        for file in files
    ]
    mean = {"file": "mean"} | {heading: f"{result[key]:{style}}" for key, heading, style in columns}
    return [*rows, mean] if len(files) > 1 else rows


def _exit_note(result: Result) -> str:
    effort = next((file["effort"] for file in result["files"] if file["effort"]), "off")
    return "" if effort == "off" else f" Those from traces could exit early, at {effort} effort."
