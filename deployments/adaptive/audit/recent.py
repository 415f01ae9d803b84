"""The latest audits, each with all its columns."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cluster.messages import Audit
from deployments.adaptive.audit.thresholds import COLUMNS, DRAFT_LEVELS, LOOSEST

WINDOW = 1000
LATEST = 300

Rows = NDArray[np.void]

_ROW = np.dtype(
    [
        ("arrived_at", float),
        ("tokens", np.int32),
        ("unprobed", np.int32),  # What it computes with no probes.
        ("is_compared", bool),
        ("is_lost", bool),
        ("could_exit", bool),
        ("spent", np.int32, COLUMNS),
        ("computed", np.int32, COLUMNS),
        ("exits", bool, COLUMNS),
        ("changed", bool, COLUMNS),
        ("has_draft", bool),
        ("draft_changed", bool),
        ("draft_written", bool, DRAFT_LEVELS),
        ("draft_kept", bool, DRAFT_LEVELS),
        ("draft_spent", np.int32, DRAFT_LEVELS),
        ("draft_computed", np.int32, DRAFT_LEVELS),
    ]
)


class Correction(NamedTuple):
    """What the answers that were written after a cut add to every exit at a probe."""

    changed: float = 0
    """The chance that the answer changes, though the probe's box had the full run's."""
    samples: int = 0
    """How many answers that rests on."""
    tokens: float = 0
    tokens_variance: float = 0


@dataclass(frozen=True)
class Recent:
    rows: Rows = field(default_factory=lambda: np.zeros(0, _ROW))
    """Those that some threshold, cap or draft would have stopped, in the order of their ends.
    The fields are those of `Audit`, with `doubtful` as `changed`."""
    latest: Rows = field(default_factory=lambda: np.zeros(0, _ROW))
    """Fewer, but none is left out: a request that never exits pays for its probes too."""
    correction: Correction = field(default_factory=Correction)

    def after(self, audit: Audit) -> "Recent":
        if audit.kind == "open":
            return self
        row, rows = _row_of(audit), self.rows
        if any(audit.exits) or (audit.draft and audit.draft.kept[-1]):
            rows = np.append(rows[1 - WINDOW :], row)
        return replace(self, rows=rows, latest=np.append(self.latest[1 - LATEST :], row))

    def with_drafts(self, level: int | None) -> "Recent":
        """The same audits, had each first tried a draft at `level`. With None, had none."""
        if level is None:
            return replace(self, rows=self.rows[self.rows["exits"].any(1)])
        return replace(self, rows=_drafted(self.rows, level), latest=_drafted(self.latest, level))

    def corrected(self, name: str, rows: Rows) -> NDArray:
        """`changed`, `spent` or `computed` of some `rows`, as the written answers correct it."""
        values, correction = rows[name], self.correction
        if name != "changed":
            return values + correction.tokens * rows["exits"] if correction.tokens else values
        if not correction.changed:
            return values
        return np.maximum(values, correction.changed * (rows["exits"] & ~rows["is_lost"][:, None]))

    def stops_first(self, column: int, usual: int | None) -> NDArray[np.bool_]:
        """The audits that `column` stops before `usual` does. An earlier stop spends less."""
        exits, spent = self.rows["exits"], self.rows["spent"]
        if usual is None:
            return exits[:, column]
        return exits[:, column] & (~exits[:, usual] | (spent[:, column] < spent[:, usual]))

    def under_both(self, name: str, column: int, usual: int | None) -> NDArray:
        """Each audit's `changed` or `computed` if the earlier of the two columns stops it."""
        values = self.corrected(name, self.rows)
        if usual is None:
            return values[:, column]
        return np.where(self.stops_first(column, usual), values[:, column], values[:, usual])

    def outcomes(
        self, column: int, usual: int | None, draft: int | None = None
    ) -> tuple[float, NDArray] | None:
        """Of the exits that `column` takes before `usual`: the share that change their answer,
        and the generated tokens that each saves. None with no evidence.

        Audits that would have kept their draft at the level `draft` get to no such exit."""
        stops = self.stops_first(column, usual)
        rows = self.rows[stops if draft is None else stops & ~self.rows["draft_kept"][:, draft]]
        changed, spent = (self.corrected(name, rows)[:, column] for name in ("changed", "spent"))
        return _outcomes(rows, changed, spent)

    def outcomes_of_drafts(self, level: int) -> tuple[float, NDArray] | None:
        """The same, of the drafts that are kept at `level`."""
        rows = self.rows[self.rows["draft_kept"][:, level]]
        return _outcomes(rows, rows["draft_changed"], rows["draft_spent"][:, level])


def _outcomes(rows: Rows, changed: NDArray, spent: NDArray) -> tuple[float, NDArray] | None:
    is_compared = rows["is_compared"]
    if not (is_compared | rows["is_lost"]).any():
        return None
    # Doubts miss some changes. So a reply that cannot be read counts as no better than others.
    like_the_compared = changed[is_compared].sum() / max(1, is_compared.sum())
    share = max(changed.mean(), like_the_compared * (1 - rows["is_lost"].mean()))
    return float(share), rows["tokens"] - spent


def _row_of(audit: Audit) -> Rows:
    row = np.zeros(1, _ROW)
    row["arrived_at"], row["could_exit"] = audit.plan.arrived_at, audit.exits[LOOSEST]
    row["tokens"] = row["unprobed"] = audit.tokens
    row["is_compared"], row["is_lost"] = audit.changed is not None, audit.is_lost
    row["spent"], row["computed"], row["exits"] = audit.spent, audit.computed, audit.exits
    row["changed"] = audit.changed or audit.doubtful or False
    if draft := audit.draft:
        row["has_draft"], row["draft_changed"] = True, draft.is_changed
        row["draft_written"], row["draft_kept"] = draft.written, draft.kept
        row["draft_spent"], row["draft_computed"] = draft.spent, draft.computed
    return row


def _drafted(rows: Rows, level: int) -> Rows:
    """As `outcome_of`, for every column at once. `exits` then has only the exits at probes."""
    rows, kept = rows.copy(), rows["draft_kept"][:, level]
    for name in ("spent", "computed", "unprobed", "exits"):
        rows[name][kept] = 0
    rows["spent"] += rows["draft_spent"][:, level, None]
    rows["computed"] += rows["draft_computed"][:, level, None]
    rows["unprobed"] += rows["draft_computed"][:, level]
    rows["changed"][kept] = rows["draft_changed"][kept, None]
    rows["could_exit"] |= rows["draft_kept"][:, -1]
    return rows
