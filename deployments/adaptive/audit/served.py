"""What was really served: the exits that were taken, and their estimated effects."""

from collections import defaultdict
from dataclasses import astuple, dataclass, field

from cluster.messages import AnswerKind, Audit, Effect, ExitReason, LoopReport, WrittenAnswer
from deployments.adaptive.audit.calibration import shows_a_shift
from deployments.adaptive.audit.draft_scoring import outcome_of
from deployments.adaptive.audit.served_drafts import DraftCounts
from deployments.adaptive.drafts import DRAFT_THRESHOLDS

_MOST_UNKNOWN = 1 / 3

DraftsByKind = defaultdict[AnswerKind, DraftCounts]


def could_exit(report: LoopReport) -> bool:
    """Whether a choice counts towards `max_changed`.

    It does if it was probed, exited with no probe, or had a draft that a threshold might keep.
    """
    confidences = report.draft.confidences if report.draft else ()
    might_be_kept = bool(confidences) and confidences[-1] > DRAFT_THRESHOLDS[-1]
    return bool(report.probes or report.reason) or might_be_kept


@dataclass
class Exits:
    exits: int = 0
    unknown: int = 0
    """Those whose effect the audit could not estimate. The sums below leave them out."""
    changed: float = 0
    saved: float = 0

    def __add__(self, other: "Exits") -> "Exits":
        return Exits(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def add(self, effect: Effect | None) -> None:
        self.exits += 1
        self.unknown += effect is None
        if effect:
            self.changed += effect.changed
            self.saved += effect.saved

    @property
    def mean(self) -> Effect | None:
        """None if too many are unknown for the others to speak for them."""
        if not self.exits or self.unknown > _MOST_UNKNOWN * self.exits:
            return None
        known = self.exits - self.unknown
        return Effect(self.changed / known, self.saved / known)


@dataclass
class Served:
    """Counts the choices that were served with early exit on, outside shadow mode."""

    since: float | None = None
    """When the first one ended, in seconds since the epoch."""
    requests: int = 0
    could_exit: int = 0
    tokens: int = 0
    """All that they generated, with probes and dropped tokens."""
    prefill: int = 0
    """The prompt tokens that engines computed for their probes, questions and continuations."""
    saved: float = 0
    """What they would have generated with early exit off, less `tokens`."""
    reasons: defaultdict[ExitReason, Exits] = field(default_factory=lambda: defaultdict(Exits))
    checks: defaultdict[ExitReason, Exits] = field(default_factory=lambda: defaultdict(Exits))
    """The exits that the audits among them would have taken, under the thresholds of the time."""
    drafts: DraftsByKind = field(default_factory=lambda: defaultdict(DraftCounts))
    """Those of requests that were not audited."""
    drafts_by_audit: DraftsByKind = field(default_factory=lambda: defaultdict(DraftCounts))
    """Of those, the ones that were tried because the audit had turned drafts on."""

    @classmethod
    def checked_by(cls, audit: Audit) -> "Served":
        served, plan = cls(), audit.plan
        outcome = outcome_of(audit, plan.threshold, plan.draft_threshold)
        if outcome.reason and not plan.is_shadow:
            served.checks[outcome.reason].add(Effect(outcome.is_changed, 0))
        return served

    @classmethod
    def charged_for(cls, answer: WrittenAnswer) -> "Served":
        if answer.plan.is_shadow:
            return cls()
        return cls(tokens=answer.tokens, prefill=answer.prefill, saved=-answer.tokens)

    def changed_by(self, reason: ExitReason) -> float | None:
        """An estimate of the answers that `reason` has changed. None if too little is known."""
        if not (exits := self.reasons.get(reason, Exits())).exits:
            return 0
        if (mean := exits.mean) is None:
            return None
        # Each exit was estimated from earlier audits, which know nothing of a shift in the traffic.
        checks = self.checks.get(reason, Exits())
        changed, checked = round(checks.changed), checks.exits
        has_shifted = shows_a_shift(changed, checked, mean.changed)
        return exits.exits * (changed / checked if has_shifted else mean.changed)

    def add(
        self, now: float, report: LoopReport, delivered: int, effect: Effect | None, saved: float
    ) -> None:
        self.since = self.since or now
        self.requests += 1
        self.could_exit += could_exit(report)
        self.tokens += delivered + report.probe_tokens + report.discarded_tokens
        self.prefill += report.prefill_tokens
        self.saved += saved
        if report.reason:
            self.reasons[report.reason].add(effect)

    def __iadd__(self, other: "Served") -> "Served":
        self.since = min(filter(None, (self.since, other.since)), default=None)
        self.requests += other.requests
        self.could_exit += other.could_exit
        self.tokens += other.tokens
        self.prefill += other.prefill
        self.saved += other.saved
        for reason, exits in other.reasons.items():
            self.reasons[reason] += exits
        for reason, exits in other.checks.items():
            self.checks[reason] += exits
        for kind, counts in other.drafts.items():
            self.drafts[kind] += counts
        for kind, counts in other.drafts_by_audit.items():
            self.drafts_by_audit[kind] += counts
        return self
