"""Recorded reasoning runs at several rates: how many are answered on time and right.

Exits are replayed with the server's own rules. A probe's tokens take steps in its request's slot.
A client hangs up at its deadline. The autopilot's evidence comes from runs of the same file, as if
shadow mode had seen them, and under a limit the usual share of requests go on being audited.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from cluster.messages import Allowance, Audit, Chains, Cut, LoopOptions, Probe
from deployments.adaptive.audit.allowance import allowance
from deployments.adaptive.audit.ledger import Ledger
from deployments.adaptive.audit.recent import WINDOW
from deployments.adaptive.audit.thresholds import LOOSEST
from deployments.adaptive.config import (
    USUAL_AUDIT_SHARE,
    AdaptiveSettings,
    options_for,
    values_under_load,
)
from deployments.adaptive.cutoffs.deadline import Pace, is_time_to_answer
from deployments.adaptive.methods import method_for
from deployments.adaptive.under_load import exit_at, meets_cap
from deployments.controller.autopilot.config import AutopilotSettings
from thinkserve.bench.autopilot.simulation import (
    RankSimulation,
    RankState,
    SimulatedRequest,
    ThinkingCutter,
    scheduler_for,
)
from thinkserve.bench.traces import calibrated, scoring
from thinkserve.bench.traces.format import Trace
from thinkserve.bench.traces.probes import options_for_run, probes_sent

SLOTS, _BUDGET = 64, 8192
_PROMPT_TOKENS = 100
_LOWEST_RATE, _HIGHEST_RATE, _HALVINGS = 0.02, 5.0, 9


@dataclass(frozen=True)
class Features:
    """The features that one simulated server has switched on."""

    settles: bool = False
    keeps_deadlines: bool = False
    autopilot: AutopilotSettings | None = None
    thinking_budget: int | None = None


class ReplayedRun:
    def __init__(self, trace: Trace, options: LoopOptions) -> None:
        self.trace, self._options = trace, options_for_run(trace, options)
        self._exits: dict[tuple[int, Cut], bool] = {}

    @cached_property
    def probes(self) -> list[Probe]:
        """The probes that a server would send."""
        return list(probes_sent(self.trace, method_for(self._options)))

    @cached_property
    def audit(self) -> Audit:
        return calibrated.scored(self.trace, self._options).audit

    def exits_at(self, probes: int, cut: Cut) -> bool:
        """Whether the thinking ends at the last of its first `probes` probes."""
        uncapped = replace(cut, thinking_cap=None)
        if (key := (probes, uncapped)) not in self._exits:
            self._exits[key] = bool(exit_at(self.probes[:probes], self._options, uncapped))
        is_capped = meets_cap(self.probes[probes - 1], cut.thinking_cap)
        return self._exits[key] or (is_capped and self._options.kind == "short")


def allowance_after(
    audited: Sequence[ReplayedRun], settings: AdaptiveSettings, autopilot: AutopilotSettings
) -> Allowance:
    ledger = Ledger(audited[0].audit.plan.rule)
    for run in audited:
        ledger.add(run.audit)
    return allowance(ledger, settings, audited[0].trace.model, autopilot)


def runs_of(traces: Sequence[Trace], settings: AdaptiveSettings) -> list[ReplayedRun]:
    model = traces[0].model
    options = replace(options_for(settings, model), under_load=values_under_load(settings, model))
    return [ReplayedRun(trace, options) for trace in traces]


@dataclass
class ReplayedChain:
    run: ReplayedRun
    probes: int = 0
    probe_tokens: int = 0
    is_audited: bool = False
    is_cut_for_load: bool = False
    outcome: scoring.RunOutcome | None = None


class SimulatedExits(ThinkingCutter):
    """Early exit. It checks the running requests once a period, so an exit can be that late."""

    def __init__(
        self,
        arm: Features,
        chains: dict[SimulatedRequest, ReplayedChain],
        deadline_s: float,
        allowance: Allowance,
    ) -> None:
        self.allowance = allowance
        self._arm, self._chains, self._deadline_s = arm, chains, deadline_s
        self._reserve = AdaptiveSettings().answer_reserve

    def follow(self, simulation: RankSimulation, cut: Cut) -> Chains:
        if not (self._arm.settles or self._arm.keeps_deadlines):
            return Chains()
        pace = _KnownPace(simulation.seconds_for(len(simulation.decoding), 0))
        lengths, cut_for_load = [], 0
        for request in simulation.decoding:
            chain = self._chains[request]
            if chain.outcome is None:
                lengths.append(self._follow(simulation, request, chain, cut, pace))
            cut_for_load += chain.is_cut_for_load
        return Chains(tuple(filter(None, lengths)), cut_for_load)

    def _follow(
        self,
        simulation: RankSimulation,
        request: SimulatedRequest,
        chain: ReplayedChain,
        cut: Cut,
        pace: Pace,
    ) -> int:
        """Advance one request. Returns its thinking tokens, or 0 if it can no longer be cut."""
        trace, probes = chain.run.trace, chain.run.probes if self._arm.settles else []
        written = simulation.step - request.first_step + 1
        for probe in probes[chain.probes :]:
            if probe.position > written - chain.probe_tokens:
                break
            chain.probes, chain.probe_tokens = chain.probes + 1, chain.probe_tokens + probe.cost
            if not chain.is_audited and chain.run.exits_at(chain.probes, cut):
                chain.is_cut_for_load = not chain.run.exits_at(chain.probes, Cut(cut.effort))
                chain.outcome = scoring.exit_at(trace, probe.position, probe.answer)
                simulation.end_after(request, chain.outcome.tokens + chain.probe_tokens)
                return 0
            simulation.end_after(request, trace.tokens + chain.probe_tokens)
        position = written - chain.probe_tokens
        if position >= trace.thinking_tokens:
            return 0
        thought_s = simulation.now - request.arrival_s - request.first_token_s
        left_s = request.arrival_s + self._deadline_s - simulation.now
        is_due = is_time_to_answer(left_s, thought_s, self._reserve, pace)
        if not (is_due and self._arm.keeps_deadlines):
            return 0 if chain.is_audited else position
        chain.outcome = scoring.fixed_budget(trace, position)
        simulation.end_after(request, chain.outcome.tokens + chain.probe_tokens)
        return 0


class _KnownPace(Pace):
    def __init__(self, seconds: float) -> None:
        self._known_s = seconds

    @property
    def seconds_per_token(self) -> float:
        return self._known_s


class ScenarioFigures(NamedTuple):
    on_time_and_right: float
    changed: float
    """The share of changed answers, among the delivered ones that could have exited."""
    samples: list[RankState]


@dataclass(frozen=True)
class Scenario:
    runs: Sequence[ReplayedRun]
    settings: AdaptiveSettings
    requests: int
    deadline_s: float
    seeds: Sequence[str]

    def play(self, arm: Features, rate: float) -> ScenarioFigures:
        """The means over the seeds, and the last one's samples."""
        good, changed, samples = zip(*(self._run(arm, rate, s) for s in self.seeds), strict=True)
        return ScenarioFigures(fmean(good), fmean(changed), samples[-1])

    def _run(self, arm: Features, rate: float, seed: str) -> ScenarioFigures:
        """Simulate one draw. Each arm and rate gets the same runs, and arrivals scaled to it."""
        rng, chains = random.Random(seed), {}
        # With their number given, Poisson arrivals are uniform, and the mean rate is exact.
        times_s = sorted(rng.uniform(0, self.requests / rate) for _ in range(self.requests))
        copies = [math.ceil(self.requests / len(self.runs))] * len(self.runs)
        runs = rng.sample(self.runs, self.requests, counts=copies)
        for at_s, run in zip(times_s, runs, strict=True):
            budget = arm.thinking_budget
            fixed = scoring.fixed_budget(run.trace, budget) if budget else None
            tokens = fixed.tokens if fixed else run.trace.tokens
            chains[SimulatedRequest(at_s, _PROMPT_TOKENS, tokens)] = ReplayedChain(
                run, outcome=fixed
            )
        allowed = Allowance()
        if arm.autopilot:
            audited = rng.sample(self.runs, min(WINDOW, len(self.runs)))
            allowed = allowance_after(audited, self.settings, arm.autopilot)
        if allowed.max_changed is not None:
            for chain in chains.values():
                chain.is_audited = rng.random() < USUAL_AUDIT_SHARE
        exits = SimulatedExits(arm, chains, self.deadline_s, allowed)
        simulation = RankSimulation(
            scheduler_for(SLOTS, _BUDGET), arm.autopilot, exits, patience_s=self.deadline_s
        )
        simulation.run(list(chains))
        outcomes = [
            (chain.run.audit, chain.outcome or scoring.full_run(chain.run.trace))
            for request, chain in chains.items()
            if request.end_s - request.arrival_s <= self.deadline_s
        ]
        changes = [
            outcome.changed
            for audit, outcome in outcomes
            if audit.changed is not None and (audit.exits[LOOSEST] or outcome.exited)
        ]
        good = sum(outcome.correct for _, outcome in outcomes) / len(chains)
        return ScenarioFigures(good, fmean(changes or [0]), simulation.samples)

    def highest_rate(self, arm: Features, share: float) -> float:
        """The most requests a second at which `share` are on time and right. 0 if there is none."""
        return _highest(lambda rate: self.play(arm, rate).on_time_and_right >= share)


def _highest(holds: Callable[[float], bool]) -> float:
    low, high = _LOWEST_RATE, _HIGHEST_RATE
    for _ in range(_HALVINGS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if holds(middle) else (low, middle)
    return 0 if low == _LOWEST_RATE else low
