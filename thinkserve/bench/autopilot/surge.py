"""A made-up surge of reasoning requests, which needs no data and moves every limit."""

import random

from cluster.control.autopilot.config import AutopilotSettings
from deployments.adaptive.config import AdaptiveSettings
from thinkserve.bench.autopilot.answers import Arm, Chain, Loop, runs_of
from thinkserve.bench.autopilot.simulation import Request, Sample, Simulation, scheduler_for
from thinkserve.bench.autopilot.targets import BOUNDS
from thinkserve.bench.traces.format import Trace

TARGETS = AutopilotSettings(enabled=True, itl_ms=50, ttft_ms=30_000, max_effort="heavy")
_PHASES = ((300, 0.3, 200), (600, 1.5, 200), (300, 0.3, 200), (300, 1.2, 2000), (300, 0.3, 200))
"""Seconds, requests a second, and prompt tokens."""
_ANSWER_TOKENS = 100


def run(seed: int) -> list[Sample]:
    rng, requests, began_s = random.Random(seed), [], 0
    for seconds, rate, prompt_tokens in _PHASES:
        for _ in range(round(seconds * rate)):
            tokens = _ANSWER_TOKENS + round(min(8000, rng.lognormvariate(7, 0.7)))
            requests.append(Request(began_s + rng.uniform(0, seconds), prompt_tokens, tokens))
        began_s += seconds
    requests.sort(key=lambda request: request.arrival_s)
    traces = [
        Trace(
            id="",
            model="",
            final_answer="",
            tokens=each.tokens,
            answer_tokens=_ANSWER_TOKENS,
            probes=[],
        )
        for each in requests
    ]
    chains = dict(zip(requests, map(Chain, runs_of(traces, AdaptiveSettings())), strict=True))
    loop = Loop(Arm(settles=True), chains, deadline_s=0)
    simulation = Simulation(scheduler_for(*BOUNDS), TARGETS, loop)
    simulation.run(requests)
    return simulation.samples
