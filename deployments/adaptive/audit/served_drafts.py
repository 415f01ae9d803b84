"""The drafts that were really tried. They show a shift in the traffic long before the audits do."""

from dataclasses import astuple, dataclass, field
from itertools import accumulate

from deployments.adaptive.audit.calibration import shows_a_shift
from deployments.adaptive.audit.draft_choice import MOST_THROWN_AWAY
from deployments.adaptive.audit.recent import LATEST

_WINDOW = 200


@dataclass(frozen=True)
class DraftCounts:
    tried: int = 0
    """With the short answers that were only guessed at."""
    kept: int = 0
    thrown_away: int = 0
    saved: float = 0
    """An estimate of the compute that they saved, net."""

    def __add__(self, other: "DraftCounts") -> "DraftCounts":
        return DraftCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@dataclass
class ServedDrafts:
    """Watches one kind's drafts, while the audit has them on.

    Once they stop paying, earlier audits no longer speak for them. That turns them off, until
    enough later audits have shown again that they pay.
    """

    fresh_audits: int = LATEST
    _batches: list[DraftCounts] = field(default_factory=list)
    """From the newest."""

    def add_audit(self) -> None:
        self.fresh_audits = min(LATEST, self.fresh_audits + 1)

    def add(self, batch: DraftCounts) -> None:
        self._batches.insert(0, batch)
        for count, lately in enumerate(accumulate(self._batches), start=1):
            is_full, written = lately.tried >= _WINDOW, lately.kept + lately.thrown_away
            if shows_a_shift(lately.thrown_away, written, MOST_THROWN_AWAY) or (
                is_full and lately.saved < 0
            ):
                self.fresh_audits, self._batches = 0, []
                return
            if is_full:
                self._batches = self._batches[:count]
                return
