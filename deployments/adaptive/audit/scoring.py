"""Score one full run: where each threshold would have stopped it, and with which answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cluster.messages import Audit, LoopOptions, Probe
from deployments.adaptive.audit.thresholds import THRESHOLDS
from deployments.adaptive.methods import method_for
from deployments.adaptive.reading.final import is_unchanged
from deployments.adaptive.schedule import tokens_to_confirm


@dataclass(frozen=True, slots=True)
class FullRun:
    probes: Sequence[Probe]
    thinking_tokens: int
    tokens: int
    answer: str
    """Empty if it ran out of tokens, or gave nothing that a probe's answer can be compared with."""


def audit_of(run: FullRun, options: LoopOptions) -> Audit:
    """An exit is charged its probes, the tokens that it drops, and an answer like the run's."""
    assert options.audit is not None
    stops = _stops(run, options)
    answer_tokens = run.tokens - run.thinking_tokens

    def spent(stop: int | None) -> int:
        if stop is None:
            return run.tokens + sum(probe.cost for probe in run.probes)
        last, probing = run.probes[stop], sum(probe.cost for probe in run.probes[: stop + 1])
        return last.position + probing + tokens_to_confirm(last) + answer_tokens

    changes = {
        stop: stop is not None
        and not is_unchanged(options.kind, run.probes[stop].answer, run.answer)
        for stop in set(stops)
    }
    return Audit(
        options.audit,
        options.kind,
        run.tokens,
        spent=tuple(map(spent, stops)),
        exits=tuple(stop is not None for stop in stops),
        changed=tuple(map(changes.__getitem__, stops)) if run.answer else None,
    )


def unscored(options: LoopOptions) -> Audit | None:
    """For an audited request whose end the loop did not see, as at a stop string."""
    if options.audit is None:
        return None
    levels = len(THRESHOLDS)
    return Audit(options.audit, options.kind, 0, (0,) * levels, (False,) * levels, None)


def _stops(run: FullRun, options: LoopOptions) -> list[int | None]:
    """For each threshold, the index of the probe that settles. A stricter one never comes first."""
    waiting = [method_for(replace(options, threshold=each)) for each in THRESHOLDS]
    stops: list[int | None] = [None] * len(waiting)
    for index, probe in enumerate(run.probes):
        if probe.position + tokens_to_confirm(probe) > run.thinking_tokens:
            break
        while waiting and waiting[-1].is_settled(run.probes[: index + 1]):
            waiting.pop()
            stops[len(waiting)] = index
    return stops
