"""Recorded reasoning runs at several rates: how many are answered on time and right.

Exits are replayed with the server's own rules. A probe's tokens take steps in its request's slot.
A client hangs up at its deadline.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from cluster.control.autopilot.config import AutopilotSettings
from cluster.messages import Chains, Cut, ExitReason, LoopOptions, Probe
from deployments.adaptive.config import AdaptiveSettings, options_for, values_under_load
from deployments.adaptive.cutoffs.deadline import Pace, is_time_to_answer
from deployments.adaptive.methods import method_for
from deployments.adaptive.under_load import exit_reason
from thinkserve.bench.autopilot.simulation import (
    Request,
    Sample,
    Simulation,
    Thinking,
    scheduler_for,
)
from thinkserve.bench.traces import scoring
from thinkserve.bench.traces.format import Trace

SLOTS, _BUDGET = 64, 8192
_PROMPT_TOKENS = 100
_LOWEST_RATE, _HIGHEST_RATE, _HALVINGS = 0.02, 5.0, 9


@dataclass(frozen=True)
class Arm:
    """What is switched on."""

    settles: bool = False
    keeps_deadlines: bool = False
    autopilot: AutopilotSettings | None = None
    thinking_budget: int | None = None


class Run:
    def __init__(self, trace: Trace, options: LoopOptions) -> None:
        self.trace, self._options = trace, scoring.options_for_run(trace, options)
        self._reasons: dict[tuple[int, Cut], ExitReason | None] = {}

    @cached_property
    def probes(self) -> list[Probe]:
        """Those that the loop would send."""
        return list(scoring.probes_sent(self.trace, method_for(self._options)))

    def exit_reason(self, probes: int, cut: Cut) -> ExitReason | None:
        key = probes, replace(cut, thinking_cap=None)
        if key not in self._reasons:
            self._reasons[key] = exit_reason(self.probes[:probes], self._options, cut)
        return self._reasons[key]


def runs_of(traces: Sequence[Trace], settings: AdaptiveSettings) -> list[Run]:
    model = traces[0].model
    options = replace(options_for(settings, model), under_load=values_under_load(settings, model))
    return [Run(trace, options) for trace in traces]


@dataclass
class Chain:
    run: Run
    probes: int = 0
    probe_tokens: int = 0
    is_capped: bool = False
    outcome: scoring.Outcome | None = None


class Loop(Thinking):
    """It looks at the running requests once a period, and so acts up to that much late."""

    def __init__(self, arm: Arm, chains: dict[Request, Chain], deadline_s: float) -> None:
        self._arm, self._chains, self._deadline_s = arm, chains, deadline_s
        self._reserve = AdaptiveSettings().answer_reserve

    def follow(self, simulation: Simulation, cut: Cut) -> Chains:
        if not (self._arm.settles or self._arm.keeps_deadlines):
            return Chains()
        pace = _KnownPace(simulation.seconds_for(len(simulation.decoding), 0))
        lengths, cut_for_load = [], 0
        for request in simulation.decoding:
            chain = self._chains[request]
            if chain.outcome is None:
                lengths.append(self._follow(simulation, request, chain, cut, pace))
            cut_for_load += chain.is_capped
        return Chains(tuple(filter(None, lengths)), cut_for_load)

    def _follow(
        self, simulation: Simulation, request: Request, chain: Chain, cut: Cut, pace: Pace
    ) -> int:
        """Returns how long its thinking is, if that goes on."""
        trace, probes = chain.run.trace, chain.run.probes if self._arm.settles else []
        written = simulation.step - request.first_step + 1
        for probe in probes[chain.probes :]:
            if probe.position > written - chain.probe_tokens:
                break
            chain.probes, chain.probe_tokens = chain.probes + 1, chain.probe_tokens + probe.cost
            if chain.run.exit_reason(chain.probes, cut):
                chain.outcome = scoring.exit_at(trace, probe.position, probe.answer)
                simulation.end_after(request, chain.outcome.tokens + chain.probe_tokens)
                return 0
            simulation.end_after(request, trace.tokens + chain.probe_tokens)
        position = written - chain.probe_tokens
        if position >= trace.thinking_tokens:
            return 0
        thought_s = simulation.now - request.arrival_s - request.first_token_s
        left_s = request.arrival_s + self._deadline_s - simulation.now
        chain.is_capped = cut.thinking_cap is not None and position >= cut.thinking_cap
        is_due = is_time_to_answer(left_s, thought_s, self._reserve, pace)
        if not (chain.is_capped or (is_due and self._arm.keeps_deadlines)):
            return position
        chain.outcome = scoring.fixed_budget(trace, position)
        simulation.end_after(request, chain.outcome.tokens + chain.probe_tokens)
        return 0


class _KnownPace(Pace):
    def __init__(self, seconds: float) -> None:
        self._known_s = seconds

    @property
    def seconds_per_token(self) -> float:
        return self._known_s


@dataclass(frozen=True)
class Scenario:
    runs: Sequence[Run]
    requests: int
    deadline_s: float
    seeds: Sequence[str]

    def on_time_and_right(self, arm: Arm, rate: float) -> tuple[float, list[Sample]]:
        """The mean share over the seeds, and the last one's samples."""
        shares, samples = zip(*(self._run(arm, rate, seed) for seed in self.seeds), strict=True)
        return fmean(shares), samples[-1]

    def _run(self, arm: Arm, rate: float, seed: str) -> tuple[float, list[Sample]]:
        """Every arm and rate gets the same runs, and the same Poisson arrivals, scaled."""
        rng, chains = random.Random(seed), {}
        # With their number given, Poisson arrivals are uniform, and the mean rate is exact.
        times_s = sorted(rng.uniform(0, self.requests / rate) for _ in range(self.requests))
        copies = [math.ceil(self.requests / len(self.runs))] * len(self.runs)
        runs = rng.sample(self.runs, self.requests, counts=copies)
        for at_s, run in zip(times_s, runs, strict=True):
            budget = arm.thinking_budget
            fixed = scoring.fixed_budget(run.trace, budget) if budget else None
            tokens = fixed.tokens if fixed else run.trace.tokens
            chains[Request(at_s, _PROMPT_TOKENS, tokens)] = Chain(run, outcome=fixed)
        loop = Loop(arm, chains, self.deadline_s)
        simulation = Simulation(
            scheduler_for(SLOTS, _BUDGET), arm.autopilot, loop, patience_s=self.deadline_s
        )
        simulation.run(list(chains))
        good = (
            request.end_s - request.arrival_s <= self.deadline_s
            and (chain.outcome or scoring.full_run(chain.run.trace)).correct
            for request, chain in chains.items()
        )
        return fmean(good), simulation.samples

    def highest_rate(self, arm: Arm, share: float) -> float:
        """The most requests a second at which `share` are on time and right. 0 if there is none."""
        return _highest(lambda rate: self.on_time_and_right(arm, rate)[0] >= share)


def _highest(holds: Callable[[float], bool]) -> float:
    low, high = _LOWEST_RATE, _HIGHEST_RATE
    for _ in range(_HALVINGS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if holds(middle) else (low, middle)
    return 0 if low == _LOWEST_RATE else low
