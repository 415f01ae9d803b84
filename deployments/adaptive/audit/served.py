"""What was really served: the exits that were taken, and their estimated effects."""

from collections import defaultdict
from dataclasses import astuple, dataclass, field

from cluster.messages import Effect, ExitReason, LoopReport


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
        known = self.exits - self.unknown
        return Effect(self.changed / known, self.saved / known) if known else None


@dataclass
class Served:
    """The choices that went through the loop outside shadow mode."""

    since: float | None = None
    """When the first one ended, in seconds since the epoch."""
    requests: int = 0
    tokens: int = 0
    """All that they generated, with probes and dropped tokens."""
    saved: float = 0
    """What they would have generated with the loop off, less `tokens`."""
    reasons: defaultdict[ExitReason, Exits] = field(default_factory=lambda: defaultdict(Exits))

    def add(
        self, now: float, report: LoopReport, delivered: int, effect: Effect | None, saved: float
    ) -> None:
        self.since = self.since or now
        self.requests += 1
        self.tokens += delivered + report.probe_tokens + report.discarded_tokens
        self.saved += saved
        if report.reason:
            self.reasons[report.reason].add(effect)

    def __iadd__(self, other: "Served") -> "Served":
        self.since = min(filter(None, (self.since, other.since)), default=None)
        self.requests += other.requests
        self.tokens += other.tokens
        self.saved += other.saved
        for reason, exits in other.reasons.items():
            self.reasons[reason] += exits
        return self
