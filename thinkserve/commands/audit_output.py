"""The reply of `/admin/adaptive-compute` in plain words, and as a plot."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from deployments.adaptive.config import USUAL_AUDIT_SHARE
from thinkserve.client.admin import lagging_replicas
from thinkserve.errors import UserError

State = Mapping[str, Any]

_NAMES = {"short": "Short answers", "tool_call": "Tool calls", "json": "JSON"}
_SUGGESTED_LIMIT = 0.05
_ENOUGH_AUDITS = 200
_SET = "thinkserve adaptive set"


def as_text(state: State) -> str:
    config = " ".join(f"{name}={json.dumps(value)}" for name, value in state["config"].items())
    advice, command = _next_step(state)
    paragraphs = [
        f"{_mode(state['config'])} {_version(state)}",
        config,
        *_findings(state["audit"]),
        f"Next: {advice}",
    ]
    text = "\n\n".join(textwrap.fill(each, 100) for each in paragraphs)
    return f"{text}\n    {command}" if command else text


def save_plot(state: State, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import.

    kinds = {kind: each for kind, each in state["audit"]["kinds"].items() if each["audited"]}
    if not kinds:
        raise UserError("There is nothing to draw, as no answer has been compared yet.")
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for kind, figures in kinds.items():
        _draw_kind(axes, f"{_NAMES[kind]}, {figures['audited']:,} audits", figures)
    if (limit := state["config"]["max_changed"]) is not None:
        axes.axhline(100 * limit, color="grey", linestyle="--", label="max_changed")
    axes.set(
        title="What settled exits would save and change, by threshold",
        xlabel="Tokens saved, net of probes (%)",
        ylabel="Answers changed (%), shaded up to the 90% bound",
    )
    axes.legend(loc="upper left")
    try:
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write {path}: {error}") from None


def _draw_kind(axes: Any, label: str, figures: State) -> None:
    def place(point: State) -> tuple[float, float]:
        return 100 * point["tokens_saved"], 100 * point["changed"] / point["audited"]

    saved, changed = zip(*map(place, figures["sweep"]), strict=True)
    (line,) = axes.plot(saved, changed, ".-", label=label)
    bounds = [100 * point["changed_at_most"] for point in figures["sweep"]]
    axes.fill_between(saved, changed, bounds, color=line.get_color(), alpha=0.15)
    if figures["threshold"] is not None:
        axes.plot(*place(figures), "o", color="black")
        offset = {"xytext": (8, -12), "textcoords": "offset points"}
        axes.annotate(f"in force: {figures['threshold']}", place(figures), **offset)


def _mode(config: State) -> str:
    if not config["enabled"]:
        return "The loop is off, unless a request asks for it."
    if config["audit_share"] == 1:
        return "Shadow mode: every request is audited, and no reply is cut short."
    audits = f"{100 * config['audit_share']:g}% of requests are audited"
    if config["max_changed"] is None:
        return f"The loop is on with a fixed threshold, and {audits}."
    limit = f"{100 * config['max_changed']:g}%"
    return f"The loop is on, exits may change {limit} of answers, and {audits}."


def _version(state: State) -> str:
    behind = ", ".join(row["id"] for row in lagging_replicas(state))
    where = f"has yet to reach {behind}" if behind else "is on every Gateway"
    return f"Version {state['version']} {where}."


def _findings(audit: State) -> Iterator[str]:
    if not (total := audit["audited"] + audit["uncomparable"]):
        yield "Nothing has been audited under this rule yet."
        return
    summary = f"{total:,} requests thought in full. Exits would have {_effect(audit)}."
    if audit["uncomparable"]:
        summary += f" Nothing is known of {audit['uncomparable']:,} that had no answer to compare."
    if audit["open_ended"]:
        summary += f" Of those, {audit['open_ended']:,} were open-ended, and never exit."
    yield summary
    for kind, figures in audit["kinds"].items():
        if figures["threshold"] is not None and figures["sweep"]:
            text = (
                f"{_NAMES[kind]}: at {figures['threshold']}, exits would have {_effect(figures)}."
            )
            if (recent := figures["recent"])["audited"] < figures["audited"]:
                text += " Of the last {audited:,}, they would have changed {changed:,}.".format_map(
                    recent
                )
            yield text
        elif figures["sweep"]:
            yield f"{_NAMES[kind]}: {figures['audited']:,} compared. None exits as settled now."


def _effect(figures: State) -> str:
    text = f"saved {_saving(figures)}"
    if not (compared := figures["audited"]):
        return text
    return (
        f"{text}, and changed {figures['changed']:,} of {compared:,} answers: "
        f"{figures['changed'] / compared:.1%}, and at most {figures['changed_at_most']:.1%} with "
        "90% confidence"
    )


def _saving(figures: State) -> str:
    interval = figures["tokens_saved_95"]
    spread = " (95%: {:.0%} to {:.0%})".format(*interval) if interval else ""
    return f"{figures['tokens_saved']:.0%} of the tokens{spread}"


def _next_step(state: State) -> tuple[str, str]:
    """Advice, and the command that follows it, if one does."""
    config, audit = state["config"], state["audit"]
    if not state["model_thinks"]:
        return "restart with a reasoning parser, as no thinking markers were found.", ""
    if not config["enabled"] or not config["audit_share"]:
        advice = "audit your traffic in shadow mode, in which no reply is cut short."
        return advice, f"{_SET} enabled=true audit_share=1"
    is_settling = any(each["threshold"] is not None for each in audit["kinds"].values())
    is_calibrating = config["max_changed"] is not None and config["audit_share"] < 1
    if is_calibrating and is_settling:
        return "nothing. The threshold follows your traffic.", ""
    limit = config["max_changed"] or _SUGGESTED_LIMIT
    if not (gains := list(_gains_under(limit, audit))):
        if audit["audited"] + audit["uncomparable"] - audit["open_ended"] < _ENOUGH_AUDITS:
            return f"wait for about {_ENOUGH_AUDITS} audits of a kind, and look again.", ""
        advice = f"no threshold is shown to save tokens and change at most {limit:.1%} of answers."
        return f"{advice} Allow more with max_changed, or leave settled exits off.", ""
    if is_calibrating:
        return "wait. The latest audits changed too many answers, so nothing settles for now.", ""
    advice = f"allow {100 * limit:g}% of answers to change. {' '.join(gains)}"
    return advice, f"{_SET} max_changed={limit} audit_share={USUAL_AUDIT_SHARE}"


def _gains_under(limit: float, audit: State) -> Iterator[str]:
    for kind, figures in audit["kinds"].items():
        safe = list(takewhile(lambda point: point["changed_at_most"] <= limit, figures["sweep"]))
        if safe and safe[-1]["tokens_saved"] > 0:
            best = safe[-1]
            yield f"{_NAMES[kind]} would exit at {best['threshold']}, and save {_saving(best)}."
