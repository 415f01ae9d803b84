"""Showing the result of `bench replay`: as text, and as a JSON file with a plot."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from thinkserve.bench.common.publishing import estimates, single_plot, table, with_interval
from thinkserve.bench.traces.changes import changes_as_text, printable
from thinkserve.reporting import Result, make_folder, write_files

_COLUMNS = (
    ("tokens_saved", "tokens saved (95%)", ".1%"),
    ("compute_saved", "net of all computed (95%)", ".1%"),
    ("accuracy_points", "accuracy, points (95%)", "+.1f"),
    ("changed", "answers changed (95%)", ".1%"),
)


def as_text(result: Result, most_changes: int | None = 0) -> str:
    """Shows the first `most_changes` of the changed answers, or all for None."""
    limit = result.get("max_tokens")
    baseline = f"Cut off at {limit:,} tokens, they" if limit else "The full runs"
    is_graded = "accuracy" in result
    grade = f" {baseline} are {result['baseline_accuracy']:.1%} right." if is_graded else ""
    rows = [_row(_rule(result), result)]
    if budget := result["fixed_budget"]:
        rows.append(_row(f"fixed budget of {budget['thinking_token_budget']:,}", budget))
    if recommended := result.get("recommended"):
        rows.append(_row(f"recommended: {_setting(recommended)}", recommended))
        rows.append(_row("  the same choice, held out", recommended["held_out"]))
    lines = [
        f"Replayed {result['runs']:,} runs of {printable(result['model'])} "
        f"on {result['problems']:,} problems.{grade}",
        "",
        table(rows),
    ]
    if "recommended" in result and not recommended:
        lines.append("No setting saves tokens within that loss.")
    lines += _kinds_as_text(result)
    side_work = "probes and drafts" if "draft_threshold" in result else "probes"
    lines.append(
        f"\n{result['exit_rate']:.0%} of runs exit early. "
        f"In the others, {side_work} are {result['overhead_without_exit']:.1%} of all tokens.\n"
        f"With their prefill, {side_work} compute {result['probe_cost']:.3f} tokens for each "
        "generated."
    )
    if missing := result.get("without_draft"):
        lines.append(f"{missing:,} runs think but have no recorded draft, and are scored without.")
    if unscored := result.get("unscored_drafts"):
        lines.append(f"{unscored:,} runs have a draft. Give --draft-first to score those.")
    if uncomparable := result["uncomparable"]:
        lines.append(f"{uncomparable:,} runs have no final answer to compare an exit's with.")
    if limit and is_graded:
        lines.append(
            f"With the thinking closed in time, {result['accuracy']:.1%} are right.\n"
            f"{result['answers_over_limit']:,} runs count as wrong because an answer as long as "
            "the recorded one would not fit."
        )
    elif result["truncated"]:
        lines.append(f"{result['truncated']:,} of the full runs ran out of tokens.")
    if result["truncated_and_exited"] and not limit:
        lines.append(
            f"{result['truncated_and_exited']:,} of those exit early here. Their answers were not "
            "recorded in full, so their cost is understated, and live they might run out too."
        )
    if calibrated := result.get("calibrated"):
        lines.append(_calibrated_as_text(calibrated))
    if result["changes"] and most_changes != 0:
        lines.append("\n" + changes_as_text(result["changes"], most_changes))
    return "\n".join(lines)


def _kinds_as_text(result: Result) -> list[str]:
    """A row for each kind, and one for its runs that think. Nothing if that says nothing new."""
    has_drafts, groups = "draft_threshold" in result, {}
    for kind, figures in result["by_kind"].items():
        groups[kind] = figures
        if (thinking := figures["thinking"]) and thinking["runs"] < figures["runs"]:
            groups[f"{kind}, thinking"] = thinking
    if len(groups) == 1 and not has_drafts:
        return []
    lines = ["", table([_kind_row(name, each, has_drafts) for name, each in groups.items()])]
    if has_drafts and (calls := groups.get("tool_call")):
        lines.append(
            f"A draft made a call in {calls['calls_added']:,} of the "
            f"{calls['runs_without_call']:,} runs that made none."
        )
    return lines


def _kind_row(name: str, figures: Result, has_drafts: bool) -> dict[str, str]:
    thinking = figures.get("thinking", figures) or {"runs": 0}
    row = {"": name, "runs": f"{figures['runs']:,}", "think": f"{thinking['runs']:,}"}
    row |= estimates(figures, _COLUMNS[:1])
    row["changed (exact 95%)"] = "-"
    if "changed" in figures:
        counts = "{changed_runs:,}/{compared:,}".format_map(figures)
        row["changed (exact 95%)"] = f"{counts}, {with_interval(figures, 'changed', '.1%')}"
    row |= estimates(figures, _COLUMNS[2:3])
    if has_drafts:
        tried = figures["drafts_kept"] + figures["drafts_discarded"]
        row["drafts kept"] = f"{figures['drafts_kept']:,}/{tried:,}"
    return row


def _calibrated_as_text(figures: Result) -> str:
    def spread(name: str) -> str:
        values = [stream[name] for stream in figures["streams"]]
        return f"{figures[name]:.1%} (from {min(values):.1%} to {max(values):.1%})"

    kept = figures["drafts_kept"] / figures["requests"]
    return (
        f"\nWith max_changed={figures['max_changed']}, on {len(figures['streams'])} streams of "
        f"{figures['requests']:,} requests drawn from these runs:\n"
        f"  tokens saved     {spread('tokens_saved')}, net of {figures['audited']:,.0f} audits\n"
        f"  net of all computed  {spread('compute_saved')}\n"
        f"  answers changed  {spread('changed')}\n"
        f"  among requests that could have exited  {spread('changed_if_it_could_exit')}"
        + (f"\n  answered by a draft  {kept:.1%}" if kept else "")
    )


def save(result: Result, folder: Path) -> None:
    make_folder(folder)
    write_files(folder, "replay", result, single_plot(_draw))


def _setting(figures: Result) -> str:
    name = "window" if "window" in figures else "threshold"
    return f"{name} {figures[name]}"


def _rule(result: Result) -> str:
    rules = [] if "no_probes" in result else [f"{result['method']}, {_setting(result)}"]
    if "draft_threshold" in result:
        rules.append(f"drafts {result['draft_threshold']}")
    return ", ".join(rules)


def _row(name: str, figures: Result) -> dict[str, str]:
    return {"": name, **estimates(figures, _COLUMNS)}


def _label_draft_thresholds(axes: Any, sweep: Sequence[Result], figure: str, scale: int) -> None:
    """Skip a point that is so close to the last labelled one that their labels would overlap."""
    left, right = axes.get_xlim()
    last = -math.inf
    for point in sweep:
        if abs((saved := 100 * point["tokens_saved"]) - last) > (right - left) / 12:
            place, last = (saved, scale * point[figure]), saved
            offset = {"xytext": (0, 7), "textcoords": "offset points", "ha": "center"}
            axes.annotate(point["draft_threshold"], place, fontsize="small", **offset)


def _draw(axes: Any, result: Result) -> None:
    """Plot accuracy against the tokens saved. With no gold answers, plot the answers changed."""
    is_graded = "accuracy" in result
    figure, scale = ("accuracy_points", 1) if is_graded else ("changed", 100)
    axes.axhline(0, color="grey", linewidth=0.8)
    curves = {
        f"{result['method']}, other settings": None if "no_probes" in result else result["sweep"],
        "other draft thresholds": result.get("draft_sweep"),
        "fixed budget": result["fixed_budget_sweep"],
    }
    for name, curve in curves.items():
        if curve and figure in result:
            saved = [100 * point["tokens_saved"] for point in curve]
            points = [scale * point[figure] for point in curve]
            # Where the curves tie, the first shows through the dashes of the second.
            axes.plot(saved, points, "x--" if name == "fixed budget" else ".-", label=name)
            low, high = ([scale * point[f"{figure}_95"][end] for point in curve] for end in (0, 1))
            axes.fill_between(saved, low, high, alpha=0.15)
    here = (100 * result["tokens_saved"], scale * result.get(figure, 0))
    axes.plot(*here, "o", color="black", label=_rule(result))
    if figure in result:
        _label_draft_thresholds(axes, result.get("draft_sweep", ()), figure, scale)
    model = printable(result["model"]).replace("$", r"\$")  # Two of them would enclose a formula.
    axes.set(
        title=f"{model}, {result['runs']:,} runs, replayed",
        xlabel=f"Tokens saved, net of probes{' and drafts' * ('draft_sweep' in result)} (%)",
        ylabel="Accuracy against the full run (points, 95% interval)"
        if is_graded
        else "Answers changed (%, 95% interval)",
    )
    axes.legend(loc="lower left" if is_graded else "upper left")
