"""Recorded arrivals at several loads: how many requests meet both latency targets."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import product
from pathlib import Path
from statistics import fmean

from cluster.control.autopilot.config import AutopilotSettings
from thinkserve.bench.autopilot.simulation import Request, Sample, Simulation, scheduler_for
from thinkserve.bench.common.jsonl import read_text
from thinkserve.errors import UserError
from thinkserve.reporting import Result

BOUNDS = 256, 8192
"""The operator's `max_num_seqs` and token budget."""
FIXED = tuple(
    (seqs, budget)
    for seqs, budget in product((32, 64, 256), (*range(128, 1025, 64), 2048, 8192))
    if seqs <= budget
)
_COLUMNS = "TIMESTAMP", "ContextTokens", "GeneratedTokens"
_MOST_TOKENS = 2**20


@dataclass(frozen=True)
class Arrival:
    at_s: float
    prompt_tokens: int
    tokens: int


def read_arrivals(path: Path) -> list[Arrival]:
    """A file in the format of Azure's LLM inference traces. Times count from its first request."""
    text = read_text(path).removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}").lstrip()
    rows, arrivals = csv.DictReader(io.StringIO(text, newline=None)), []
    try:
        for row in rows:
            at, prompt, tokens = (row[column].strip() for column in _COLUMNS)
            sizes = [max(1, int(size)) for size in (prompt, tokens)]
            if max(sizes) > _MOST_TOKENS:
                raise ValueError(f"a request has over {_MOST_TOKENS:,} tokens")
            arrivals.append((datetime.fromisoformat(at).timestamp(), *sizes))
    except (KeyError, AttributeError):
        raise UserError(f"{path}, line {rows.line_num}: needs {', '.join(_COLUMNS)}") from None
    except (ValueError, csv.Error) as error:
        raise UserError(f"{path}, line {rows.line_num}: {error}") from None
    if not arrivals:
        raise UserError(f"{path} holds no requests")
    first = min(arrivals)[0]
    return [
        Arrival(at - first, int(prompt), int(tokens)) for at, prompt, tokens in sorted(arrivals)
    ]


def after(arrivals: Sequence[Arrival], start_s: float) -> list[Arrival]:
    return [replace(each, at_s=each.at_s - start_s) for each in arrivals if each.at_s >= start_s]


def share_on_target(
    arrivals: Sequence[Arrival],
    load: float,
    targets: AutopilotSettings,
    fixed: tuple[int, int] | None = None,
) -> tuple[float, list[Sample]]:
    """With the autopilot, unless `fixed` gives the limits. `load` multiplies the arrival rate."""
    assert targets.itl_ms and targets.ttft_ms
    requests = [Request(each.at_s / load, each.prompt_tokens, each.tokens) for each in arrivals]
    autopilot = None if fixed else targets
    simulation = Simulation(
        scheduler_for(*fixed or BOUNDS), autopilot, slow_s=targets.itl_ms / 1000
    )
    simulation.run(requests)
    on_target = (
        each.first_token_s <= targets.ttft_ms / 1000 and 10 * each.slow_gaps < each.tokens
        for each in requests
    )
    return fmean(on_target), simulation.samples


def compare(rows: Sequence[Result]) -> Result:
    """`rows` hold, for each load, the autopilot's share and those of `FIXED`."""
    means = [fmean(shares) for shares in zip(*(row["fixed"] for row in rows), strict=True)]
    return {
        "autopilot": fmean(row["autopilot"] for row in rows),
        "best_fixed": max(means),
        "best_setting": FIXED[means.index(max(means))],
    }


def at_load(
    arrivals: Sequence[Arrival], load: float, targets: AutopilotSettings
) -> tuple[Result, list[Sample]]:
    share, samples = share_on_target(arrivals, load, targets)
    fixed = [share_on_target(arrivals, load, targets, setting)[0] for setting in FIXED]
    row = {
        "load": load,
        "requests_per_s": load * len(arrivals) / max(1, arrivals[-1].at_s),
        "autopilot": share,
        "best_fixed": max(fixed),
        "best_setting": FIXED[fixed.index(max(fixed))],
        "untuned": fixed[FIXED.index(BOUNDS)],
        "fixed": fixed,
    }
    return row, samples
