"""Sums over all the audits of one kind, for every threshold and cap, with and without drafts."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cluster.messages import Audit, DraftAudit
from deployments.adaptive.audit.recent import Correction
from deployments.adaptive.audit.thresholds import LOOSEST

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Savings:
    """Sums over requests, from which the share of tokens saved and its interval follow."""

    requests: float = 0
    tokens: float = 0
    counted: float = 0
    """What was saved, if each answer were as long as its full run's."""
    tokens_squared: float = 0
    counted_squared: float = 0
    products: float = 0
    correction: float = 0
    """What the real answers take beyond that, going by those that were written."""
    correction_variance: float = 0

    def __add__(self, other: "Savings") -> "Savings":
        return Savings(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def saved(self) -> float:
        return self.counted - self.correction

    @property
    def share(self) -> float:
        return self.saved / self.tokens if self.tokens else 0.0

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval, by the delta method for a ratio of sums."""
        if self.requests < 2 or not self.tokens:
            return None
        raw = self.counted / self.tokens
        residuals = self.counted_squared - 2 * raw * self.products + raw**2 * self.tokens_squared
        variance = max(0.0, residuals) * self.requests / (self.requests - 1)
        spread = _Z * math.sqrt(variance + self.correction_variance) / self.tokens
        return self.share - spread, min(1.0, self.share + spread)


class Cell(NamedTuple):
    """The sums for one column, and one threshold for drafts or none."""

    tokens_saved: float = 0
    tokens_saved_squared: float = 0
    tokens_saved_products: float = 0
    compute_saved: float = 0
    compute_saved_squared: float = 0
    compute_saved_products: float = 0
    exits: float = 0
    """Those at a probe, which are also what the next two count."""
    changed: float = 0
    unchanged: float = 0
    could_exit: float = 0
    kept: float = 0
    thrown_away: float = 0
    drafts_changed: float = 0

    def further_changes(self, correction: Correction) -> float:
        """How many of the `unchanged` boxes are followed by another answer."""
        return self.unchanged * correction.changed


def cells_of(audit: Audit, level: int | None = None) -> NDArray[np.float64]:
    """One audit's `Cell` for each column, and then for no probes, with its draft at `level`."""
    tokens, is_compared = audit.tokens, audit.changed is not None
    draft: DraftAudit | None = None if level is None else audit.draft
    level = level or 0
    is_kept = bool(draft and draft.kept[level])
    costs = np.array([(*audit.spent, tokens), (*audit.computed, tokens)], float) * (not is_kept)
    if draft:
        costs += [[draft.spent[level]], [draft.computed[level]]]
    exits = np.array((*audit.exits, False)) & (not is_kept)
    changed = exits & (np.array((*audit.changed, False)) if audit.changed else False)
    values = (
        *(each for saved in tokens - costs for each in (saved, saved**2, saved * tokens)),
        *(exits, changed, exits & ~changed & is_compared),
        is_compared and (audit.exits[LOOSEST] or bool(draft and draft.kept[-1])),
        is_kept,
        bool(draft and draft.written[level]) and not is_kept,
        is_compared and is_kept and bool(draft and draft.is_changed),
    )
    cells = np.empty((len(exits), len(values)))
    for index, value in enumerate(values):
        cells[:, index] = value
    return cells
