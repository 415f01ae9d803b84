"""A sweep's result as a table and as a plot."""

from statistics import mean
from typing import Any

from rich.console import Console

from thinkserve.bench.tuning.grid import THROUGHPUT, Point, measured, pareto_front, usable
from thinkserve.client.live_settings import describe
from thinkserve.reporting import Result, table

_COLUMNS = {
    THROUGHPUT: "tokens/s",
    "p50_ttft_ms": "TTFT\np50 ms",
    "p99_ttft_ms": "TTFT\np99 ms",
    "p50_itl_ms": "ITL\np50 ms",
    "p99_itl_ms": "ITL\np99 ms",
}
_PANELS = {"ttft": "Time to first token", "itl": "Inter-token latency"}


def show(result: Result, console: Console) -> None:
    points = measured(result["points"])
    names = [name.replace("_", " ") for name in points[0]["settings"]]
    rows = table(*(_in_two_lines(name) for name in names), *_COLUMNS.values(), "")
    for point in points:
        figures = (f"{point[name]:,.1f}" for name in _COLUMNS)
        style = "bold green" if point["settings"] == result["best"] else None
        rows.add_row(*map(str, point["settings"].values()), *figures, _remark(point), style=style)
    console.print(rows)

    for point in result["points"]:
        if "refused" in point:
            console.print(f"Skipped {describe(point['settings'])}: {point['refused']}")
    if not all(point["cache_was_reset"] for point in points):
        console.print("A cache reset was refused: other traffic may have skewed these figures.")
    overhead_ms = 1000 * mean(point["overhead_s"] for point in points)
    console.print(f"Reconfiguring and resetting the caches took {overhead_ms:,.0f} ms a point.")
    console.print(_conclusion(result), soft_wrap=True)


def plot(result: Result, figure: Any) -> None:
    points = usable(result["points"])
    figure.suptitle(f"{result['model']}. Labels: {', '.join(result['points'][0]['settings'])}")
    for axes, (kind, label) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        targeted = (name for name in result["targets"] if kind in name)
        latency = next(targeted, f"p99_{kind}_ms")
        front = sorted(pareto_front(points, latency), key=lambda point: point[latency])
        axes.plot(*_places(points, latency), "o", color="silver")
        axes.plot(*_places(front, latency), "o-", drawstyle="steps-post", label="Pareto front")
        if best := [point for point in points if point["settings"] == result["best"]]:
            axes.plot(*_places(best, latency), "*", markersize=15, label="best on target")
        if latency in result["targets"]:
            axes.axvline(result["targets"][latency], color="grey", linestyle="--", label="target")
        for point in points:
            text = ", ".join(map(str, point["settings"].values()))
            place = point[latency], point[THROUGHPUT]
            axes.annotate(text, place, (5, 4), textcoords="offset points", fontsize=8)
        axes.set(xlabel=f"{label}, {latency[:3]} (ms)", ylabel="Output tokens a second")
        axes.margins(0.12)
        axes.legend()


def _in_two_lines(name: str) -> str:
    words = name.split()
    half = (len(words) + 1) // 2
    return " ".join(words[:half]) + "\n" + " ".join(words[half:]) if len(words) > 1 else name


def _places(points: list[Point], latency: str) -> tuple[list[float], list[float]]:
    return [point[latency] for point in points], [point[THROUGHPUT] for point in points]


def _remark(point: Point) -> str:
    if point["failed"]:
        return f"{point['failed']} failed"
    return "Pareto" if point["pareto"] else ""


def _conclusion(result: Result) -> str:
    if not result["complete"]:
        return "The sweep stopped early."
    if not result["targets"]:
        return "The settings are as they were. Give a --target to have the best point named."
    targets = ", ".join(f"{name} <= {limit:g}" for name, limit in result["targets"].items())
    if result["best"] is None:
        return f"No point meets {targets}. The settings are as they were."
    best = describe(result["best"])
    if result["applied"]:
        return f"Applied the best point with {targets}: {best}"
    return f"To apply the best point with {targets}:\n  thinkserve scheduler set {best}"
