"""Showing the result of `bench replay`: as text, and as a JSON file with a plot."""

from pathlib import Path
from typing import Any

from thinkserve.bench.common.publishing import single_plot, with_interval
from thinkserve.reporting import Result, make_folder, write_files


def as_text(result: Result) -> str:
    limit = result.get("max_tokens")
    baseline = f"Cut off at {limit:,} tokens, they" if limit else "The full runs"
    lines = [
        f"Replayed {result['runs']:,} runs of {result['model']} on {result['problems']:,} problems."
        f" {baseline} are {result['baseline_accuracy']:.1%} right.",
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
    if limit:
        lines.append(
            f"With the thinking closed in time, {result['accuracy']:.1%} are right.\n"
            f"{result['answers_over_limit']:,} runs count as wrong because an answer as long as "
            "the recorded one would not fit."
        )
    elif result.get("truncated"):
        lines.append(f"{result['truncated']:,} of the full runs ran out of tokens.")
    if result.get("truncated_and_exited") and not limit:
        lines.append(
            f"{result['truncated_and_exited']:,} of those exit early here. Their answers were not "
            "recorded in full, so their cost is understated, and live they might run out too."
        )
    return "\n".join(lines)


def save(result: Result, folder: Path) -> None:
    make_folder(folder)
    write_files(folder, "replay", result, single_plot(_draw))


def _setting(figures: Result) -> str:
    name = "window" if "window" in figures else "threshold"
    return f"{name} {figures[name]}"


def _row(name: str, figures: Result) -> str:
    saved = with_interval(figures, "tokens_saved", ".1%")
    points = with_interval(figures, "accuracy_points", "+.1f")
    return f"{name:<33} {saved:<25} {points}"


def _draw(axes: Any, result: Result) -> None:
    axes.axhline(0, color="grey", linewidth=0.8)
    curves = {result["method"]: result["sweep"], "fixed budget": result["fixed_budget_sweep"]}
    for name, curve in curves.items():
        if curve:
            saved = [100 * point["tokens_saved"] for point in curve]
            points = [point["accuracy_points"] for point in curve]
            # Where the curves tie, the first shows through the dashes of the second.
            axes.plot(saved, points, "x--" if name == "fixed budget" else ".-", label=name)
            low, high = zip(*(point["accuracy_points_95"] for point in curve), strict=True)
            axes.fill_between(saved, low, high, alpha=0.15)
    here = (100 * result["tokens_saved"], result["accuracy_points"])
    axes.plot(*here, "o", color="black", label=_setting(result))
    axes.set(
        title=f"{result['model']}, {result['runs']:,} runs, replayed",
        xlabel="Tokens saved, net of probes (%)",
        ylabel="Accuracy against the full run (points, 95% interval)",
    )
    axes.legend(loc="lower left")
