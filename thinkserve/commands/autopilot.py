"""Set latency targets for the server to hold, and see what it observes and has decided."""

import argparse
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from deployments.controller.autopilot.config import AutopilotChange, AutopilotSettings
from thinkserve.commands.live_resource import act, add_actions, add_flags, print_state, typed_change
from thinkserve.reporting import console, table

_LATENCIES = {"itl_ms": "between tokens", "ttft_ms": "to the first token"}
_DECISIONS_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _, change = add_actions(parser, "Show the targets, what is observed, and the latest decisions.")
    add_flags(change, AutopilotSettings)


def run(args: argparse.Namespace) -> int:
    state = act(args, "autopilot", lambda: typed_change(args, AutopilotChange))
    return print_state(args, "autopilot", state, _show)


def _show(state: Mapping[str, Any]) -> None:
    config = state["config"]
    console.print(f"Version {state['version']}. {_summary(config)}")
    rows = table("90th percentile, ms", "target", "observed")
    for name, words in _LATENCIES.items():
        values = config[name], state["observed"][name]
        rows.add_row(f"{words} ({name})", *("" if ms is None else f"{ms:,.1f}" for ms in values))
    console.print(rows)
    queued, paused = state["observed"]["queued"], state["observed"]["paused"]
    limits = _in_words(state["limits"])
    console.print(f"In force: {limits}. Queued: {queued}. Paused streams: {paused}.")
    if prefill := state["observed"].get("prefill"):
        console.print(_of_prefill_groups(prefill))
    if config["max_effort"] and config["ttft_ms"]:
        lines = (
            _whom_it_cuts(state["tenants"]) if "tenants" in state else [_allowed(state["allowed"])]
        )
        for line in lines:
            console.print(line, markup=False)
    for message in state["unmet"].values():
        console.print(message, style="yellow")
    if state["decisions"]:
        console.print()
    for decision in state["decisions"][-_DECISIONS_SHOWN:]:
        moves = (
            f"{name} {move['from'] or 'none'} -> {move['to'] or 'none'}"
            for name, move in decision["change"].items()
        )
        at = datetime.fromtimestamp(decision["time"])
        whose = f" for {decision['tenant']}" if "tenant" in decision else ""
        console.print(f"{at:%b %d %H:%M:%S}  {', '.join(moves)}{whose}, as {decision['reason']}.")


def _of_prefill_groups(seen: Mapping[str, Any]) -> str:
    if not seen["ranks"]:
        return "No prefill group is up."
    return f"Prefill ranks: {seen['ranks']}. Busy: {seen['busy']:.0%}. Prompts: {seen['prompts']}."


def _in_words(limits: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in limits.items() if value is not None)


def _whom_it_cuts(tenants: Mapping[str, Any]) -> Iterator[str]:
    for name, tenant in tenants.items():
        limits = _in_words(tenant["limits"])
        cut = f"its thinking is cut, to {limits}" if limits else "its thinking is not cut"
        yield f"{name} is over its share, and {cut}. {_allowed(tenant['allowed'])}"
    yield "No other tenant's thinking is cut." if tenants else "No tenant is over its share."


def _summary(config: Mapping[str, Any]) -> str:
    if not config["enabled"]:
        return "The autopilot is off. To turn it on: thinkserve autopilot set enabled=true"
    if not any(config[name] for name in _LATENCIES):
        return "The autopilot is on, but has no target. Set itl_ms or ttft_ms."
    if config["max_effort"] and config["ttft_ms"]:
        return f"The autopilot is on, and may cut thinking up to the effort {config['max_effort']}."
    return "The autopilot is on. It cuts no thinking without both ttft_ms and max_effort."


def _allowed(allowed: Mapping[str, Any]) -> str:
    if (limit := allowed["max_changed"]) is None:
        return "No max_changed is set, so it moves only among the efforts."
    names = "confidence", "thinking_cap"
    cuts = " ".join(f"{name}={allowed[name]}" for name in names if allowed[name] is not None)
    found = f"cuts down to {cuts}" if cuts else "no deeper cut"
    return f"The audit shows {found} to be within max_changed={limit:g}."
