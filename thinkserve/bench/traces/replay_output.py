"""Showing the result of `bench replay`: as text, and as a JSON file with a plot."""

import json
from pathlib import Path
from typing import Any

from thinkserve.errors import UserError

Figures = dict[str, Any]


def as_text(result: Figures) -> str:
    lines = [
        f"Replayed {result['runs']:,} runs of {result['model']} on {result['problems']:,} problems."
        f" The full runs are {result['baseline_accuracy']:.1%} right.",
        "",
        f"{'':<34}{'tokens saved (95%)':<26}accuracy, points (95%)",
        _row(f"{result['method']}, {_setting(result)}", result),
    ]
    if budget := result["fixed_budget"]:
        lines.append(_row(f"fixed budget of {budget['thinking_token_budget']:,}", budget))
    if recommended := result.get("recommended"):
        lines.append(_row(f"recommended: {_setting(recommended)}", recommended))
        lines.append(_row("  the same choice, held out", recommended["held_out"]))
    elif "recommended" in result:
        lines.append("No setting saves tokens within that loss.")
    lines.append(
        f"\n{result['exit_rate']:.0%} of runs exit early. "
        f"In the others, probes are {result['overhead_without_exit']:.1%} of all tokens."
    )
    return "\n".join(lines)


def save(result: Figures, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "replay.json").write_text(json.dumps(result, indent=2) + "\n")
        _plot(result, folder / "replay.png")
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None


def _setting(figures: Figures) -> str:
    knob = "window" if "window" in figures else "threshold"
    return f"{knob} {figures[knob]}"


def _row(name: str, figures: Figures) -> str:
    saved = "{:.1%} ({:.1%} to {:.1%})".format(figures["tokens_saved"], *figures["tokens_saved_95"])
    points = "{:+.1f} ({:+.1f} to {:+.1f})".format(
        figures["accuracy_points"], *figures["accuracy_points_95"]
    )
    return f"{name:<33} {saved:<25} {points}"


def _plot(result: Figures, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and only needed here.

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color="grey", linewidth=0.8)
    curves = {result["method"]: result["sweep"], "fixed budget": result["fixed_budget_sweep"]}
    for name, curve in curves.items():
        if curve:
            saved = [100 * point["tokens_saved"] for point in curve]
            axes.plot(saved, [point["accuracy_points"] for point in curve], ".-", label=name)
            low, high = zip(*(point["accuracy_points_95"] for point in curve), strict=True)
            axes.fill_between(saved, low, high, alpha=0.15)
    here = (100 * result["tokens_saved"], result["accuracy_points"])
    axes.plot(*here, "o", color="black", label=_setting(result))
    axes.set(
        title=f"{result['model']}, {result['runs']:,} runs, replayed",
        xlabel="Tokens saved, probes charged (%)",
        ylabel="Accuracy against the full run (points, 95% interval)",
    )
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=130)
