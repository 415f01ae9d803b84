"""The audits so far, added up for each kind of answer, and the exits that were really taken."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from cluster.messages import AnswerKind, Audit, ExitReason, WrittenAnswer
from deployments.adaptive.audit.recent import Correction, Recent
from deployments.adaptive.audit.served import Exits, Served
from deployments.adaptive.audit.served_drafts import ServedDrafts
from deployments.adaptive.audit.sums import Cell, Savings, cells_of
from deployments.adaptive.audit.thresholds import CAPS, COLUMNS, DRAFT_LEVELS, THRESHOLDS
from deployments.adaptive.audit.written import Written

FIRST_AUDITS = 200
"""Under `max_changed`, each kind's first requests are all audited, to get evidence soon."""
_PERIOD = 2000
_BYTES_FOR_SUMS = 16_000

_SUMS = (
    *("compared", "uncomparable", "drafts", "overhead"),
    *("_tokens", "_tokens_squared", "_cells", "_added_by_drafts"),
)


class Tally:
    """The audits of one kind of answer. A *column* is a threshold or a cap, or None for no probes.

    A `draft` is a level in `DRAFT_THRESHOLDS`, or None for no drafts.
    """

    def __init__(self) -> None:
        self.compared = self.uncomparable = 0
        self.drafts = 0
        """The audits that tried one."""
        self.recent = Recent()
        self.written = Written()
        self.served_drafts = ServedDrafts()
        self.blind_cuts = [Exits() for _ in CAPS]
        self.first_at = self.last_at = 0.0
        self.is_lopsided = False
        """Whether some of the first audits are still running. Easy requests finish first, so
        those that have ended are no fair sample."""
        self._is_established = False
        self._cutoffs: defaultdict[tuple[ExitReason, int, int], Exits] = defaultdict(Exits)
        """By reason, and by how many thresholds and draft levels would not have come first."""
        self._tokens = self._tokens_squared = 0
        self._cells = np.zeros((COLUMNS + 1, len(Cell._fields)))
        self._added_by_drafts = np.zeros((DRAFT_LEVELS, 1, 1))
        """What each level changes in `_cells`. It takes their shape with the first draft."""
        self.overhead = 0
        """What engines computed for these audits' probes, questions, drafts and answers."""

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        """Their counts and savings together. It has no recent audits, so it allows no threshold."""
        total, corrections = cls(), [(Correction(), 1e-9)]
        for each in tallies:
            for name in _SUMS:
                setattr(total, name, getattr(total, name) + getattr(each, name))
            total.written.counts += each.written.counts
            corrections.append((each.recent.correction, each.could_exit))
        values, weights = zip(*corrections, strict=True)
        changed, _, tokens, variance = np.average(values, 0, weights).tolist()
        samples = sum(each.samples for each in values)
        total.recent = Recent(correction=Correction(changed, samples, tokens, variance))
        return total

    @property
    def requests(self) -> int:
        return self.compared + self.uncomparable

    @property
    def could_exit(self) -> int:
        """The compared audits that some threshold would have stopped."""
        return round(self.cell(None).could_exit)

    @property
    def exits(self) -> NDArray[np.int64]:
        """For each column, with no drafts."""
        return self._cells[:COLUMNS, Cell._fields.index("exits")].astype(np.int64)

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        arrays = self.recent.rows, self.recent.latest, self._cells, self._added_by_drafts
        return sum(each.nbytes for each in arrays)

    def add(self, audit: Audit, now: float = 0) -> None:
        self.first_at, self.last_at = self.first_at or now, now
        self._cells += (cells := cells_of(audit))
        if audit.draft:
            self.drafts += 1
            drafted = np.array([cells_of(audit, level) for level in range(DRAFT_LEVELS)])
            self._added_by_drafts = self._added_by_drafts + drafted - cells
        self.overhead += audit.overhead
        self._tokens += audit.tokens
        self._tokens_squared += audit.tokens**2
        self.uncomparable += audit.changed is None
        self.compared += audit.changed is not None
        self.recent = self.recent.after(audit)
        self.served_drafts.add_audit()
        for exits, effect in zip(self.blind_cuts, audit.blind_cuts, strict=False):
            exits.add(effect)
        if audit.cutoff:
            reason, known = audit.cutoff
            unkept = audit.draft.kept.count(False) if audit.draft else DRAFT_LEVELS
            self._cutoffs[reason, audit.exits[: len(THRESHOLDS)].count(False), unkept].add(known)

    def add_written(self, answer: WrittenAnswer) -> None:
        self.overhead += answer.tokens + answer.prefill
        self.written.add(answer)
        self.recent = replace(self.recent, correction=self.written.correction)

    def note_first_audits(self, are_running: bool) -> bool:
        """Returns whether anything changed. A Gateway that joins later holds nothing up."""
        before = self.is_lopsided, self._is_established
        self._is_established |= not are_running and self.requests >= FIRST_AUDITS
        self.is_lopsided = are_running and not self._is_established
        return before != (self.is_lopsided, self._is_established)

    def cell(self, column: int | None, draft: int | None = None) -> Cell:
        column = COLUMNS if column is None else column
        sums = self._cells[column]
        if draft is not None and self.drafts:
            sums = sums + self._added_by_drafts[draft, column]
        return Cell(*sums.tolist())

    def changed_at_probes(self, column: int | None, draft: int | None = None) -> float:
        """The compared audits whose exit changes the answer, as the written answers correct it."""
        cell = self.cell(column, draft)
        return cell.changed + cell.further_changes(self.recent.correction)

    def tokens_saved(self, column: int | None, draft: int | None = None) -> Savings:
        """The savings in generated tokens."""
        cell = self.cell(column, draft)
        sums = cell.tokens_saved, cell.tokens_saved_squared, cell.tokens_saved_products
        return self._savings(*sums, cell.exits)

    def compute_saved(self, column: int | None, draft: int | None = None) -> Savings:
        """The savings in all tokens that an engine computes, prefill included."""
        cell = self.cell(column, draft)
        sums = cell.compute_saved, cell.compute_saved_squared, cell.compute_saved_products
        return self._savings(*sums, cell.exits)

    def _savings(self, saved: float, squared: float, products: float, exits: float) -> Savings:
        correction = self.recent.correction
        return Savings(
            requests=self.requests,
            tokens=self._tokens,
            counted=saved,
            tokens_squared=self._tokens_squared,
            counted_squared=squared,
            products=products,
            correction=exits * correction.tokens,
            correction_variance=exits**2 * correction.tokens_variance,
        )

    def cutoffs(self, reason: ExitReason, level: int | None, draft: int | None = None) -> Exits:
        """The audits that `reason` closes before they settle at `level`, or keep their draft."""
        reached = (
            exits
            for (each, stricter, unkept), exits in self._cutoffs.items()
            if each == reason
            and (level is None or level < stricter)
            and (draft is None or draft < unkept)
        )
        return sum(reached, Exits())


@dataclass
class Ledger:
    """All audits under one `rule`. Those under another say nothing about it, and are left out."""

    rule: str
    kinds: defaultdict[AnswerKind, Tally] = field(default_factory=lambda: defaultdict(Tally))
    served: Served = field(default_factory=Served)
    _periods: tuple[Served, Served] = field(default_factory=lambda: (Served(), Served()))

    def add(self, entry: Audit | WrittenAnswer | Served, now: float = 0) -> None:
        if not isinstance(entry, Served) and entry.plan.rule != self.rule:
            return
        if isinstance(entry, Audit):
            self.kinds[entry.kind].add(entry, now)
            entry = Served.checked_by(entry)
        elif isinstance(entry, WrittenAnswer):
            self.kinds["short"].add_written(entry)
            entry = Served.charged_for(entry)
        for kind, batch in entry.drafts_by_audit.items():
            if kind in self.kinds:
                self.kinds[kind].served_drafts.add(batch)
        self.served += entry
        earlier, latest = self._periods
        latest += entry
        self._periods = (latest, Served()) if latest.requests >= _PERIOD else (earlier, latest)

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        return _BYTES_FOR_SUMS + sum(tally.size for tally in self.kinds.values())

    @property
    def served_lately(self) -> Served:
        """The last few thousand requests, in which a long good past cannot hide a bad present."""
        lately = Served()
        for period in self._periods:
            lately += period
        return lately

    def of(self, kind: AnswerKind) -> Tally:
        """The tally of `kind`. Unlike `kinds[kind]`, this adds nothing to the ledger."""
        return self.kinds.get(kind) or Tally()
