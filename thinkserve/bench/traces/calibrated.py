"""Play a stream of recorded runs through the server's own audit, under `max_changed`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from cluster.messages import Audit, AuditPlan, LoopOptions
from deployments.adaptive.audit.draft_scoring import Outcome, outcome_of, tokens_wasted
from deployments.adaptive.audit.ledger import Ledger
from deployments.adaptive.audit.policy import Policy
from deployments.adaptive.audit.scoring import FullRun, audit_of
from deployments.adaptive.config import AdaptiveSettings
from deployments.adaptive.drafts import DRAFT_THRESHOLDS
from deployments.adaptive.methods import method_for
from thinkserve.bench.traces.drafted import draft_of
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
    """What its probes and its draft generate if it is audited."""


@dataclass(frozen=True, slots=True)
class ServedRun:
    run: ScoredRun
    is_audited: bool
    threshold: float | None
    """The threshold in force for its kind of answer."""
    outcome: Outcome
    """What it gets unless it is audited."""

    @property
    def tokens(self) -> int:
        run = self.run
        return run.audit.tokens + run.probe_tokens if self.is_audited else self.outcome.spent

    @property
    def computed(self) -> int:
        audit = self.run.audit
        return audit.tokens + audit.overhead if self.is_audited else self.outcome.computed

    @property
    def is_changed(self) -> bool:
        is_compared = self.run.audit.changed is not None
        return not self.is_audited and is_compared and self.outcome.is_changed


def scored_under(
    settings: AdaptiveSettings, traces: Sequence[Trace], options: LoopOptions
) -> list[ScoredRun]:
    """The runs as a server with these settings would audit them, with drafts or without."""
    allows_drafts = Policy(settings, Ledger(_PLAN.rule)).allows_drafts
    return [scored(trace, options, allows_drafts(trace.kind)) for trace in traces]


def scored(trace: Trace, options: LoopOptions, tries_draft: bool = False) -> ScoredRun:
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
    if tries_draft:
        loosest = replace(options, draft_threshold=DRAFT_THRESHOLDS[-1])
        run = replace(run, draft=draft_of(trace, loosest))
    audit = audit_of(run, replace(options, audit=_PLAN))
    return ScoredRun(options, audit, sum(probe.cost for probe in probes) + tokens_wasted(run.draft))


def serve(
    runs: Iterable[ScoredRun], settings: AdaptiveSettings, seed: int = 0
) -> Iterator[ServedRun]:
    """Serve `runs` under the audit, one after another."""
    random, ledger = np.random.default_rng(seed), Ledger(_PLAN.rule)
    policy = Policy(settings, ledger)
    for run in runs:
        is_audited = random.random() < policy.audit_share(run.options.kind)
        threshold = policy.threshold(run.options)
        outcome = outcome_of(run.audit, threshold, policy.draft_threshold(run.options))
        yield ServedRun(run, is_audited, threshold, outcome)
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
    could_exit = [each for each in compared if each.outcome.could_exit]
    full_tokens = sum(each.run.audit.tokens for each in served)
    return {
        "tokens_saved": 1 - sum(each.tokens for each in served) / full_tokens,
        "compute_saved": 1 - sum(each.computed for each in served) / full_tokens,
        "changed": sum(each.is_changed for each in compared) / max(1, len(compared)),
        "changed_if_it_could_exit": fmean([each.is_changed for each in could_exit] or [0]),
        "audited": sum(each.is_audited for each in served),
        "drafts_kept": sum(not e.is_audited and e.outcome.reason == "draft" for e in served),
        "uncomparable": len(served) - len(compared),
    }
