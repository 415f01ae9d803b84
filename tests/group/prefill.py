"""Compare a prefill group with shared groups, on DeepSeek-R1 and sixteen simulated H200s."""

import argparse
from contextlib import closing
from typing import NamedTuple

from tests.group.command_line import parse_with_traces, prepare_environment
from tests.group.host import latency_on
from tests.group.setups import Setup, overlay_args
from tests.rehearsal.host import Hosts
from ubatch.gpu.deepep_limits import HIGH_THROUGHPUT, LOW_LATENCY

_OVERLAY = overlay_args("expert-parallel")
_UNSPLIT = {"ubatch_size": 0}


def _shared(groups, size, backend=LOW_LATENCY, budget=256, chunk=0, **engine):
    engine |= {"data_parallel_size": size, "all2all_backend": backend}
    engine |= {"max_num_batched_tokens": budget, "long_prefill_token_threshold": chunk}
    return {"model": _OVERLAY["model"], "groups": groups, "engine": _OVERLAY["engine"] | engine}


def _apart(prefill=(), **engine):
    return _shared(1, 8, **engine) | {"prefill": {"groups": 1, **dict(prefill)}}


LAYOUTS = {
    "8+8": _apart(**_UNSPLIT),
    "8+8/split": _apart(),
    "8+8/min-64": _apart({"min_tokens": 64}, **_UNSPLIT),
    "8+8/min-64/2048": _apart(
        {"min_tokens": 64, "engine": {"max_num_batched_tokens": 2048}}, **_UNSPLIT
    ),
    "8/ll-256": _shared(1, 8, **_UNSPLIT),
    "16/ll-256": _shared(1, 16, **_UNSPLIT),
    "16/ll-256/split": _shared(1, 16),
    "16/ll-256/chunk-128": _shared(1, 16, chunk=128, **_UNSPLIT),
    "16/ll-508": _shared(1, 16, budget=508, **_UNSPLIT),
    "16/ht-16384/chunk-1024": _shared(1, 16, HIGH_THROUGHPUT, 16384, 1024, **_UNSPLIT),
    "16/ht-16384": _shared(1, 16, HIGH_THROUGHPUT, 16384, **_UNSPLIT),
    "2x8/ht-16384": _shared(2, 8, HIGH_THROUGHPUT, 16384, **_UNSPLIT),
}
"""`8+8` is a decode group and a prefill group. The others are shared groups of that many ranks,
with their DeepEP backend and token budget. `split` ones use two microbatches."""


class Case(NamedTuple):
    long_every: int
    seconds: float
    """At `low`. Steps are slower at `high`, which gets `_LONGER` times as many."""
    seed: int
    layouts: list[str]


_CHAINS = 560
"""With the long prompts, these fill 70% of the KV cache of eight ranks on average."""
_LONGER = 1.6
_NOT_CANDIDATES = "8+8/min-64", "8+8/min-64/2048", "8/ll-256"
CASES = {
    "tuning": Case(10, 12, 0, [name for name in LAYOUTS if name not in _NOT_CANDIDATES]),
    "long": Case(10, 45, 1, ["8+8", "16/ht-16384", "16/ll-508", "8+8/min-64", "8+8/min-64/2048"]),
    "short": Case(0, 15, 1, ["8+8", "8+8/min-64", "8/ll-256", "16/ll-256"]),
}


def _ms(seconds):
    return "-" if seconds is None else f"{1000 * seconds:.0f}"


_COLUMNS = {
    "Gap": lambda f: _ms(f.gap_s),
    "p99": lambda f: _ms(f.gap_p99_s),
    "p99.9": lambda f: _ms(f.gap_p999_s),
    "Worst": lambda f: _ms(f.longest_gap_s),
    "Short": lambda f: _ms(f.short_first_token_s),
    "Long": lambda f: _ms(f.long_first_token_s),
    "Graph": lambda f: f"{f.full_graph_share:.1%}",
    "Tokens/s": lambda f: f"{f.tokens_per_s:.0f}",
    "Prompts": lambda f: f"{f.short_prompts}+{f.long_prompts}",
    "Remote": lambda f: f.prefills.get("remote", 0),
    "Preempt": lambda f: f.preemptions,
    "KV room": lambda f: f"{f.kv_tokens / 1e6:.1f}M",
}


def _print_row(label, cells):
    print(f"{label:<24}" + "".join(f"{cell:>9}" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.group.prefill", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="+", choices=CASES, metavar="CASE", help=", ".join(CASES))
    add("--timing", nargs="+", choices=("low", "high"), default=("low", "high"))
    add("--layouts", nargs="+", choices=LAYOUTS, metavar="NAME", help=", ".join(LAYOUTS))
    add("--no-attention", action="store_true", help="Leave out the arithmetic of attention.")
    args = parse_with_traces(parser)

    prepare_environment()
    print("Times are in ms. Short and Long are the median first tokens of those prompts.")
    with closing(Hosts()) as hosts:
        for name, timing in ((name, timing) for name in args.cases for timing in args.timing):
            case = CASES[name]
            seconds = case.seconds * (_LONGER if timing == "high" else 1)
            run = seconds, args.traces.resolve(), timing, case.seed, not args.no_attention
            _print_row(f"{name}, timing {timing}", _COLUMNS)
            for layout in args.layouts or case.layouts:
                setup = Setup(LAYOUTS[layout], _CHAINS, long_every=case.long_every)
                figures = latency_on(hosts, setup, *run)
                _print_row(layout, (cell(figures) for cell in _COLUMNS.values()))


if __name__ == "__main__":
    main()
