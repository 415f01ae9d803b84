"""The audits so far, added up for each kind of answer."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from cluster.messages import AnswerKind, Audit
from deployments.adaptive.audit.thresholds import THRESHOLDS

WINDOW = 1000
"""The latest compared audits of each kind, from which its threshold is chosen."""

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Savings:
    """Sums over requests, from which the share of tokens saved and its interval follow."""

    requests: float = 0
    tokens: float = 0
    saved: float = 0
    tokens_squared: float = 0
    saved_squared: float = 0
    products: float = 0

    def __add__(self, other: "Savings") -> "Savings":
        return Savings(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def share(self) -> float:
        return self.saved / self.tokens if self.tokens else 0.0

    @property
    def interval(self) -> tuple[float, float] | None:
        """At 95%, by the delta method for a ratio of sums."""
        if self.requests < 2:
            return None
        share = self.share
        residuals = self.saved_squared - 2 * share * self.products + share**2 * self.tokens_squared
        variance = max(0.0, residuals) * self.requests / (self.requests - 1)
        spread = _Z * math.sqrt(variance) / self.tokens
        return share - spread, min(1.0, share + spread)


class Tally:
    """The audits of one kind of answer. Each array has a column for each threshold."""

    def __init__(self) -> None:
        self.compared = self.uncomparable = 0
        self.changed, self.exits = np.zeros((2, len(THRESHOLDS)), np.int64)
        self.recent: NDArray[np.bool_] = np.zeros((0, len(THRESHOLDS)), bool)
        """Whether each of the latest compared audits would have changed, oldest first."""
        self._tokens = self._tokens_squared = 0
        self._saved = np.zeros((3, len(THRESHOLDS)))

    @property
    def requests(self) -> int:
        return self.compared + self.uncomparable

    def add(self, audit: Audit) -> None:
        saved = audit.tokens - np.array(audit.spent, float)
        self._saved += saved, saved**2, saved * audit.tokens
        self._tokens += audit.tokens
        self._tokens_squared += audit.tokens**2
        self.exits += audit.exits
        if audit.changed is None:
            self.uncomparable += 1
        else:
            self.compared += 1
            self.changed += audit.changed
            self.recent = np.vstack([self.recent[1 - WINDOW :], audit.changed])

    def savings(self, level: int | None) -> Savings:
        """With no level there are no exits and no probes."""
        saved, squared, products = (0, 0, 0) if level is None else self._saved[:, level].tolist()
        return Savings(self.requests, self._tokens, saved, self._tokens_squared, squared, products)

    def saved_by_one_exit(self, level: int) -> float:
        """On average, and net of the probes of the requests that do not exit."""
        return self.savings(level).saved / max(1, int(self.exits[level]))


@dataclass
class Ledger:
    """Audits under another `rule` say nothing about this one, and are left out."""

    rule: str
    kinds: defaultdict[AnswerKind, Tally] = field(default_factory=lambda: defaultdict(Tally))

    def add(self, audit: Audit) -> None:
        if audit.plan.rule == self.rule:
            self.kinds[audit.kind].add(audit)
