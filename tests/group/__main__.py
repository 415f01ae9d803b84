"""Compare early exit on and off, on real schedulers and a virtual clock, with no GPU and no Ray."""

import argparse
import json
from contextlib import closing
from dataclasses import asdict, replace

from tests.group.command_line import parse_with_traces, prepare_environment
from tests.group.host import capacity_on, compare_on
from tests.group.setups import SETUPS
from tests.rehearsal.host import Hosts

_ROWS = {
    "Steps on a full graph": "{0.full_graph_share:.1%}",
    "First token, median and p95": "{0.first_token_s:.3f} s, {0.first_token_p95_s:.3f} s",
    "Probes": "{0.probes}",
    "Refused: no room, not cached": "{0.no_room}, {0.not_cached}",
    "Computed for probes, a token": "{0.probe_cost:.3f}",
    "KV cache in use": "{0.kv_usage:.0%}",
    "Preemptions": "{0.preemptions}",
    "Longest pause, median and worst": "{0.median_pause_s:.2f} s, {0.longest_pause_s:.2f} s",
    "Requests finished": "{0.finished}",
    "Tokens generated": "{0.generated}",
    "Time": "{0.seconds:.1f} s",
}


def as_text(setup, result):
    arms = result.off, result.on
    rows = [("Early exit", "off", "on")]
    rows += [(label, *map(form.format, arms)) for label, form in _ROWS.items()]
    for graph, parts in sorted(result.off.steps | result.on.steps):
        shares = (arm.steps.get((graph, parts), 0) / sum(arm.steps.values()) for arm in arms)
        rows.append((f"Steps: {graph}, in {parts}", *(f"{share:.1%}" for share in shares)))
    if not setup.window:
        saved = f"{result.tokens_saved:.1%}, {result.compute_saved:.1%}"
        rows.append(("Saved: generated, computed", "", saved))
    return "\n".join("  {:<33}{:>20}{:>20}".format(*row) for row in rows)


def as_json(figures):
    steps = {f"{graph}/{parts}": count for (graph, parts), count in figures.steps.items()}
    ratios = {"full_graph_share": figures.full_graph_share, "probe_cost": figures.probe_cost}
    return asdict(figures) | {"steps": steps} | ratios


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.group", description=__doc__)
    add = parser.add_argument
    add("setups", nargs="+", choices=SETUPS, metavar="SETUP", help=", ".join(SETUPS))
    add("--scale", type=float, default=1, help="Of the requests to run, or the steps to count.")
    add("--timing", choices=("low", "high", "fitted"), default="low", help="The assumed costs.")
    add("--seed", type=int, default=0, help="Of the choice of runs.")
    add("--closed-loop", action="store_true", help="Replace each request that ends in a window.")
    add("--capacity", action="store_true", help="Saturate the group, as `bench capacity` does.")
    add("--json", action="store_true", help="Print one JSON object for each set-up.")
    args = parse_with_traces(parser)

    prepare_environment()
    with closing(Hosts()) as hosts:
        for name in args.setups:
            setup = replace(SETUPS[name].scaled(args.scale), same_arrivals=not args.closed_loop)
            if args.capacity:
                arms = capacity_on(hosts, setup, args.traces.resolve(), args.timing)
                print(json.dumps({"setup": name, "timing": args.timing} | arms), flush=True)
                continue
            result = compare_on(hosts, setup, args.traces.resolve(), args.timing, args.seed)
            if args.json:
                arms = {"off": as_json(result.off), "on": as_json(result.on)}
                print(json.dumps({"setup": name, "timing": args.timing} | arms), flush=True)
            else:
                print(f"{name}, timing {args.timing}\n{as_text(setup, result)}", flush=True)


if __name__ == "__main__":
    main()
