"""Showing the result of `bench batch`."""

from typing import Any

from thinkserve.bench.accuracy.arms import EFFORTS
from thinkserve.bench.common.publishing import Result, error_bars, estimates, marker, table

_WITH_INTERVALS = (
    ("tokens_saved", "tokens saved (95%)", ".1%"),
    ("accuracy", "accuracy (95%)", ".0%"),
    ("accuracy_points", "points against off (95%)", "+.1f"),
    ("changed", "answers changed (95%)", ".0%"),
)


def as_text(result: Result) -> str:
    arms = result["arms"]
    parts = [_title(result), table([_costs(arm) for arm in arms])]
    if any(name in arm for arm in arms for name, _, _ in _WITH_INTERVALS):
        parts.append(
            table([{"arm": _name(arm), **estimates(arm, _WITH_INTERVALS)} for arm in arms])
        )
    notes = [note for arm in arms for note in _notes(arm)]
    return "\n\n".join([*parts, *notes])


def draw(axes: Any, result: Result) -> None:
    """Plot accuracy against tokens. If the problems have no answers, plot the exit rate."""
    is_graded = "accuracy" in result["arms"][0]
    name, label = ("accuracy", "Accuracy") if is_graded else ("exit_rate", "Early exits")
    for index, arm in enumerate(result["arms"]):
        axes.errorbar(
            arm["mean_tokens"],
            100 * arm[name],
            xerr=error_bars([arm], "mean_tokens"),
            yerr=error_bars([arm], name, scale=100),
            **marker(index, len(result["arms"])),
            linestyle="none",
            elinewidth=0.8,
            capsize=3,
            label=_name(arm),
        )
    axes.set(
        title=_title(result),
        xlabel="Tokens a run, including probe and discarded tokens",
        ylabel=f"{label} (%, 95% interval)",
    )
    axes.legend(labelspacing=1)


def _title(result: Result) -> str:
    return f"{result['model']}, {result['problems']:,} problems of {result['dataset']}, live"


def _name(arm: Result) -> str:
    if arm.get("vote", {}).get("runs"):
        return f"{arm['arm']} (votes)"
    is_matched = arm["arm"].partition(":")[2] in EFFORTS
    return f"{arm['arm']} ({arm['thinking_token_budget']:,})" if is_matched else arm["arm"]


def _costs(arm: Result) -> dict[str, str]:
    return {
        "arm": _name(arm),
        "wall, s": f"{arm['wall_s']:,.1f}",
        "tokens": f"{arm['tokens']:,}",
        "of them probe": f"{arm['probe_tokens']:,}",
        "discarded": f"{arm['discarded_tokens']:,}",
        "early": str(arm["exits"]["early"]),
        "natural": str(arm["exits"]["natural"]),
        "truncated": str(arm["truncated"]),
    }


def _notes(arm: Result) -> list[str]:
    notes = []
    if arm["resumed"]:
        notes.append(f"{arm['arm']} was resumed: its wall time is the sum of its parts.")
    if truncated := arm["truncated"]:
        note = f"{arm['arm']}: {truncated:,} of {arm['runs']:,} runs ran out of tokens"
        if after_exit := arm["truncated_after_exit"]:
            note += f", {after_exit:,} of them after an early exit"
        if rescued := arm["rescued"]:
            note += f". For {rescued:,} the server cut the thinking to get an answer"
        notes.append(f"{note}. Raise --max-tokens, or the context length, to see them finish.")
    if uncomparable := arm.get("uncomparable"):
        notes.append(f"{arm['arm']}: {uncomparable:,} runs have no answer under off to compare.")
    if arm["arm"] in EFFORTS and not arm["loop_runs"]:
        notes.append(f"{arm['arm']}: early exit never ran. Is thinking off, or is this plain vLLM?")
    if "vote" in arm:
        notes.append(f"{arm['arm']}: {_vote_note(arm['vote'], arm['runs'])}")
    if path := arm.get("samples_file"):
        notes.append(f"{arm['arm']}: replay its samples with `thinkserve bench votes {path}`.")
    return notes


def _vote_note(vote: Result, runs: int) -> str:
    if not vote["runs"]:
        return "no reply came from a vote. Is this plain vLLM?"
    return (
        f"{vote['runs']:,} of {runs:,} replies came from a vote. On average {vote['started']:.1f} "
        f"samples started, {vote['finished']:.1f} finished and {vote['agreeing']:.1f} agreed. "
        "The tokens are those of all samples."
    )
