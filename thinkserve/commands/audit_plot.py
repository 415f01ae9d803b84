"""The plot of `thinkserve adaptive get`: tokens saved against answers changed."""

from pathlib import Path
from typing import Any

from thinkserve.commands.audit_output import KIND_NAMES, State, draft_threshold_of
from thinkserve.errors import UserError

_MARKS = {"best": ("*", 15), "cautious": ("s", 8), "in force": ("o", 5)}
"""Each choice's marker and its size. They may fall on one point, so the smallest is on top."""


def save_plot(state: State, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import.

    kinds = {kind: each for kind, each in state["audit"]["kinds"].items() if each["could_exit"]}
    if not kinds:
        raise UserError("There is nothing to draw, as no answer that could exit has been compared.")
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for kind, figures in kinds.items():
        _draw_kind(axes, f"{KIND_NAMES[kind]}, {figures['could_exit']:,} audits", figures)
    if (limit := state["config"]["max_changed"]) is not None:
        axes.axhline(100 * limit, color="grey", linestyle="--", label="max_changed")
    axes.set(
        title="What settled exits save and change, by threshold",
        xlabel="Tokens saved, net of probes and their prefill (%)",
        ylabel="Answers changed (%), shaded up to the 90% bound",
    )
    axes.legend(loc="upper left")
    try:
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot write {path}: {error}") from None


def _draw_kind(axes: Any, label: str, figures: State) -> None:
    def place(point: State) -> tuple[float, float]:
        return 100 * point["compute_saved"], 100 * point["changed"] / max(1, point["could_exit"])

    saved, changed = zip(*map(place, figures["sweep"]), strict=True)
    (line,) = axes.plot(saved, changed, ".-", label=label)
    bounds = [100 * point["changed_at_most"] for point in figures["sweep"]]
    axes.fill_between(saved, changed, bounds, color=line.get_color(), alpha=0.15)
    for name, (marker, size) in _MARKS.items():
        point = figures.get(name, figures)
        drafts = point and (point.get("draft_threshold") or draft_threshold_of(point))
        if point and (point["threshold"] is not None or drafts):
            rule = [str(point["threshold"])] if point["threshold"] is not None else []
            rule += [f"drafts at {drafts}"] if drafts else []
            limit = f", max_changed={point['max_changed']:g}" if "max_changed" in point else ""
            face = line.get_color() if limit else "black"
            style = {"markersize": size, "markerfacecolor": face, "color": "black"}
            axes.plot(*place(point), marker, label=f"{name}: {', '.join(rule)}{limit}", **style)
