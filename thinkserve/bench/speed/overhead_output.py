"""The ratios, table and plot of `bench overhead`."""

from typing import Any

from rich.console import Console

from thinkserve.reporting import Result, table

_BASELINE = "vllm"
_FIGURE_OF = {
    "1 stream": "first_token_ms",
    "32 streams": "tokens_per_s",
    "320 streams": "tokens_per_s",
    "32 streams, loop on": "tokens_per_s",
    "32 streams, unmerged": "tokens_per_s",
}


def ratios(servers: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Each case as a ratio to bare vLLM, or, if vLLM lacks it, to the server's own 32 streams."""
    found: dict[str, dict[str, float]] = {name: {} for name in servers}
    for name, server in servers.items():
        for label, case in server["cases"].items():
            if label not in ("1 stream", "32 streams"):
                base = server["cases"]["32 streams"]
            elif _BASELINE in servers:
                base = servers[_BASELINE]["cases"][label]
            else:
                continue
            found[name][label] = case[_FIGURE_OF[label]] / base[_FIGURE_OF[label]]
    return found


def show(result: Result, console: Console) -> None:
    rows = table("server", "case", "TTFT ms", "tokens/s", "tokens/chunk", "ratio")
    for name, server in result["servers"].items():
        for label, case in server["cases"].items():
            ratio = result["ratios"][name].get(label)
            is_latency = _FIGURE_OF[label] == "first_token_ms"
            rows.add_row(
                name,
                label,
                f"{case['first_token_ms']:.1f}" if is_latency else "",
                "" if is_latency else f"{case['tokens_per_s']:,.0f}",
                "" if is_latency else f"{case['tokens_per_chunk']:.1f}",
                "" if ratio is None else f"{ratio:.2f}",
            )
    console.print(rows)
    _show_costs(result["servers"], console)
    console.print(
        f"Medians of {result['repeats']} on {result['cores']} cores. Ratios are to {_BASELINE} "
        "at 1 and 32 streams, and otherwise to the server's own 32 streams."
    )
    for name, server in result["servers"].items():
        if memory := server["memory"]:
            console.print(
                f"{name} held {memory[0]['mb']:,.0f} MB, and {memory[-1]['mb']:,.0f} MB after "
                f"{memory[-1]['requests']:,} more requests."
            )


def _show_costs(servers: dict[str, Any], console: Console) -> None:
    rows = table("server", "case", "Gateway", "Serve's proxy", title="CPU time, µs a token")
    for name, server in servers.items():
        for label, case in server["cases"].items():
            costs = case["gateway_us_per_token"], case["proxy_us_per_token"]
            if costs[0] and _FIGURE_OF[label] == "tokens_per_s":
                rows.add_row(name, label, *(f"{cost:,.0f}" if cost else "" for cost in costs))
    if rows.row_count:
        console.print(rows)


def plot(result: Result, figure: Any) -> None:
    latency, throughput, memory = figure.subplots(1, 3)
    servers = result["servers"]
    for axes, label, title in (
        (latency, "1 stream", "First token, 1 stream (ms)"),
        (throughput, "32 streams", "Tokens/s, 32 streams"),
    ):
        values = [server["cases"][label][_FIGURE_OF[label]] for server in servers.values()]
        axes.bar_label(axes.bar(list(servers), values), fmt="{:,.0f}")
        axes.set(title=title)
        axes.set_xticks(range(len(servers)), list(servers), rotation=30, ha="right")
    samples = [sample for server in servers.values() for sample in server["memory"]]
    memory.plot([s["requests"] for s in samples], [s["mb"] for s in samples], "o-")
    most = max((sample["mb"] for sample in samples), default=1)
    memory.set(title="thinkserve's memory (MB)", xlabel="Requests", ylim=(0, 1.1 * most))
