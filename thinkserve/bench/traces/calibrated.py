"""Play a stream of recorded runs through the server's own audit, under `max_changed`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from cluster.messages import Audit, AuditPlan, LoopOptions
from deployments.adaptive.audit.ledger import Ledger
from deployments.adaptive.audit.policy import Policy
from deployments.adaptive.audit.scoring import FullRun, audit_of
from deployments.adaptive.audit.thresholds import LOOSEST, level_of
from deployments.adaptive.config import AdaptiveSettings
from deployments.adaptive.methods import method_for
from thinkserve.bench.traces.format import Trace
from thinkserve.bench.traces.probes import options_for_run, probes_sent

REQUESTS, STREAMS = 10_000, 20
_PLAN = AuditPlan("replayed", None)


@dataclass(frozen=True, slots=True)
class ScoredRun:
    """A recorded run, and what each threshold would do to it."""

    options: LoopOptions
    audit: Audit
    probe_tokens: int


@dataclass(frozen=True, slots=True)
class ServedRun:
    run: ScoredRun
    is_audited: bool
    threshold: float | None
    """The threshold in force for its kind of answer."""

    @property
    def tokens(self) -> int:
        audit, level = self.run.audit, level_of(self.threshold)
        if self.is_audited:
            return audit.tokens + self.run.probe_tokens
        return audit.tokens if level is None else audit.spent[level]

    @property
    def computed(self) -> int:
        audit, level = self.run.audit, level_of(self.threshold)
        if self.is_audited:
            return audit.tokens + audit.overhead
        return audit.tokens if level is None else audit.computed[level]

    @property
    def is_changed(self) -> bool:
        changed, level = self.run.audit.changed, level_of(self.threshold)
        return not self.is_audited and level is not None and changed is not None and changed[level]


def scored(trace: Trace, options: LoopOptions) -> ScoredRun:
    options = options_for_run(trace, options)
    options = replace(options, may_settle=options.kind != "open")
    probes = list(probes_sent(trace, method_for(options)))
    answer = (
        trace.without_defaults(trace.final_answer)
        if trace.is_comparable and options.kind != "open"
        else ""
    )
    run = FullRun(
        probes, trace.thinking_tokens, trace.tokens, answer, is_lost=not trace.answer_tokens
    )
    audit = audit_of(run, replace(options, audit=_PLAN))
    return ScoredRun(options, audit, sum(probe.cost for probe in probes))


def serve(
    runs: Iterable[ScoredRun], settings: AdaptiveSettings, seed: int = 0
) -> Iterator[ServedRun]:
    """Serve `runs` under the audit, one after another."""
    random, ledger = np.random.default_rng(seed), Ledger(_PLAN.rule)
    policy = Policy(settings, ledger)
    for run in runs:
        is_audited = random.random() < policy.audit_share(run.options.kind)
        yield ServedRun(run, is_audited, policy.threshold(run.options))
        if is_audited:
            ledger.add(run.audit)
            policy = Policy(settings, ledger)


def calibrated(runs: Sequence[ScoredRun], settings: AdaptiveSettings, seed: int) -> dict[str, Any]:
    """The mean figures of several streams, as one stream's depend on which runs are audited."""
    streams = [one_stream(runs, settings, STREAMS * seed + each) for each in range(STREAMS)]
    means = {name: fmean(stream[name] for stream in streams) for name in streams[0]}
    return {"max_changed": settings.max_changed, "requests": REQUESTS, **means, "streams": streams}


def one_stream(
    runs: Sequence[ScoredRun], settings: AdaptiveSettings, seed: int
) -> dict[str, float]:
    """The figures over `REQUESTS` requests, drawn from `runs` with replacement."""
    draws = np.random.default_rng([seed, 1]).integers(len(runs), size=REQUESTS)
    served = list(serve((runs[each] for each in draws), settings, seed))
    compared = [each for each in served if each.run.audit.changed is not None]
    could_exit = [each for each in compared if each.run.audit.exits[LOOSEST]]
    full_tokens = sum(each.run.audit.tokens for each in served)
    return {
        "tokens_saved": 1 - sum(each.tokens for each in served) / full_tokens,
        "compute_saved": 1 - sum(each.computed for each in served) / full_tokens,
        "changed": sum(each.is_changed for each in compared) / max(1, len(compared)),
        "changed_if_it_could_exit": fmean([each.is_changed for each in could_exit] or [0]),
        "audited": sum(each.is_audited for each in served),
        "uncomparable": len(served) - len(compared),
    }
