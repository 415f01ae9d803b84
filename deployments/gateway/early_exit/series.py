"""A Gateway's Prometheus series for early exit's settings and its audit."""

from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric

from cluster.messages import AnswerKind, Audit, ExitReason, LoopReport, Versioned, WrittenAnswer
from deployments.adaptive.audit.draft_scoring import outcome_of
from deployments.adaptive.audit.served import could_exit
from deployments.adaptive.audit.served_drafts import DraftCounts
from deployments.adaptive.config import AdaptiveSettings
from deployments.controller.early_exit.service import MOST_LEDGERS

_OTHERS = "(others)"
"""The label of the tenants that have no series of their own. No tenant can have this name."""


class _NetSavings:
    """A counter of savings. It cannot fall, so a cost is taken from the savings that follow."""

    def __init__(self, counter: Counter) -> None:
        self._counter, self._unpaid = counter, 0.0

    def add(self, saved: float) -> None:
        self._counter.inc(max(0, saved - self._unpaid))
        self._unpaid = max(0, self._unpaid - saved)


class LoopSeries:
    """Each tenant has series of its own, up to a bound, as each is held to its own limit."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._version = _gauge(registry, "config_version", "The version of the settings in force.")
        self._enabled = _gauge(registry, "enabled", "Whether early exit is on.")
        self._by_tenant = {"": TenantSeries()}
        self._others: TenantSeries | None = None
        registry.register(self)

    @property
    def tenants(self) -> Collection[str]:
        return self._by_tenant.keys()

    def show(self, applied: Versioned[AdaptiveSettings]) -> None:
        self._version.set(applied.version)
        self._enabled.set(applied.config.enabled)

    def show_tenant(
        self,
        tenant: str,
        limit: float | None,
        own_limit: float | None,
        thresholds: Mapping[AnswerKind, float | None],
        draft_thresholds: Mapping[AnswerKind, float | None],
    ) -> None:
        """Give `tenant` its own series if there is room, and set their gauges."""
        if tenant not in self._by_tenant and len(self._by_tenant) <= MOST_LEDGERS:
            self._by_tenant[tenant] = TenantSeries()
        if tenant in self._by_tenant:
            self._by_tenant[tenant].show(limit, own_limit, thresholds, draft_thresholds)

    def keep_only(self, tenants: Collection[str]) -> None:
        for tenant in self._by_tenant.keys() - {"", *tenants}:
            del self._by_tenant[tenant]

    def of(self, tenant: str) -> "TenantSeries":
        if tenant in self._by_tenant:
            return self._by_tenant[tenant]
        self._others = self._others or TenantSeries()
        return self._others

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        others = {_OTHERS: self._others} if self._others else {}
        for tenant, series in (self._by_tenant | others).items():
            label = {"tenant": tenant} if tenant else {}
            for family in series.registry.collect():
                samples, family.samples = family.samples, []
                families.setdefault(family.name, family).samples += [
                    sample._replace(labels=sample.labels | label) for sample in samples
                ]
        return iter(families.values())


class TenantSeries:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._limit = self._gauge("max_changed", "The share of answers that may change, or 1.")
        self._limit.set(1)
        self._own_limit = self._gauge("own_max_changed", "A tenant's own max_changed, or 0.")
        self._threshold = self._gauge("threshold", "The threshold in force, or 1.", "kind")
        self._audits = self._counter(
            "audits", "Audits, judged at the threshold then in force.", "kind", "result"
        )
        self._tokens = self._counter("audit_tokens", "The tokens of the audited requests.")
        self._spent = self._counter("audit_tokens_with_exits", "What exits would have left.")
        self._computed = self._counter("audit_compute_with_exits", "Tokens with exits and prefill.")
        self._audits_could_exit = self._counter(
            "audits_could_exit", "Compared audits that some threshold would have stopped."
        )
        self._could_exit = self._counter(
            "requests_could_exit", "Choices that were probed or cut, outside shadow mode."
        )
        self._tokens_saved = _NetSavings(
            self._counter("estimated_tokens_saved", "Generated tokens that exits saved, net.")
        )
        self._compute_saved = _NetSavings(
            self._counter("estimated_compute_saved", "Tokens that exits saved, net of prefill too.")
        )
        self._changes = self._counter(
            "estimated_changes", "Answers that exits changed, by the audit's estimate.", "reason"
        )
        self._draft_threshold = self._gauge(
            "draft_threshold", "The threshold for drafts, or 1 once they are off again.", "kind"
        )
        self._kinds_with_drafts: set[AnswerKind] = set()
        self._drafts = self._counter("drafts", "Drafts outside audits.", "kind", "result")
        self._written = self._counter(
            "written_answers", "Answers that audits wrote after a cut, against its box.", "result"
        )
        for reason in get_args(ExitReason):
            if reason != "draft":  # It appears with the first draft.
                self._changes.labels(reason)
        for labels in product(get_args(AnswerKind), ("unchanged", "changed", "uncomparable")):
            self._audits.labels(*labels)

    def show(
        self,
        limit: float | None,
        own_limit: float | None,
        thresholds: Mapping[AnswerKind, float | None],
        draft_thresholds: Mapping[AnswerKind, float | None],
    ) -> None:
        self._limit.set(limit or 1)
        self._own_limit.set(own_limit or 0)
        for kind, threshold in thresholds.items():
            self._threshold.labels(kind).set(1 if threshold is None else threshold)
        for kind, threshold in draft_thresholds.items():
            if threshold is not None or kind in self._kinds_with_drafts:
                self._kinds_with_drafts.add(kind)
                self._draft_threshold.labels(kind).set(1 if threshold is None else threshold)

    def record_audit(self, audit: Audit) -> None:
        outcome = outcome_of(audit, audit.plan.threshold, audit.plan.draft_threshold)
        result = "uncomparable"
        if audit.changed is not None:
            result = "changed" if outcome.is_changed else "unchanged"
            self._audits_could_exit.inc(outcome.could_exit)
        self._audits.labels(audit.kind, result).inc()
        self._tokens.inc(audit.tokens)
        self._spent.inc(outcome.spent)
        self._computed.inc(outcome.computed)

    def record_written(self, answer: WrittenAnswer) -> None:
        result = "changed" if answer.is_changed else "mended"
        if answer.is_changed in (None, answer.is_box_changed):
            result = "unfinished" if answer.is_changed is None else "as_the_box"
        self._written.labels(result).inc()
        if not answer.plan.is_shadow:
            self._tokens_saved.add(-answer.tokens)
            self._compute_saved.add(-answer.tokens - answer.prefill)

    def record_drafts(self, kind: AnswerKind, drafts: DraftCounts) -> None:
        self._changes.labels("draft")
        self._drafts.labels(kind, "kept").inc(drafts.kept)
        self._drafts.labels(kind, "thrown_away").inc(drafts.thrown_away)
        self._drafts.labels(kind, "not_begun").inc(drafts.tried - drafts.kept - drafts.thrown_away)

    def record_effect(self, report: LoopReport, changed: float, saved: float) -> None:
        """`saved` counts generated tokens only."""
        self._could_exit.inc(could_exit(report))
        self._tokens_saved.add(saved)
        self._compute_saved.add(saved - report.prefill_tokens)
        if report.reason:
            self._changes.labels(report.reason).inc(changed)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return _gauge(self.registry, name, meaning, *labels)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"thinkserve_adaptive_{name}", meaning, labels, registry=self.registry)


def _gauge(registry: CollectorRegistry, name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"thinkserve_adaptive_{name}", meaning, labels, registry=registry)
