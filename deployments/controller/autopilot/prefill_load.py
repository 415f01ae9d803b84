"""Whether first tokens wait for the prefill groups, which less thinking would not speed up.

A prompt that would wait long at a prefill group is computed where it decodes. So too few prefill
groups show as a queue on the decode ranks, with slots and KV blocks to spare.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from deployments.controller.autopilot.causes import Shortage

_MEMORY_S = 10
_TOO_BUSY = 0.7
"""As a share of the time. From here on, most prompts find the groups at work on another."""
_FULL_NOW = 0.95


class PrefillReport(NamedTuple):
    """One prefill rank's work for clients. Background work is left out, as it gives way."""

    busy: float
    """The share of the time since the last report in which it had a prompt."""
    prompts: int


@dataclass(frozen=True)
class PrefillObserved:
    ranks: int = 0
    """Those that answer."""
    busy: float = 0
    """The mean over those ranks and the last few seconds."""
    prompts: int = 0
    """Those that they now compute or queue."""

    @property
    def remedy(self) -> str:
        """What to do about a missed target, if there are too few prefill groups."""
        if not self.ranks:
            return "No prefill group is up, so long prompts are computed where they decode."
        if self.busy >= _TOO_BUSY:
            return f"The prefill groups are busy {self.busy:.0%} of the time. Add a prefill group."
        return ""


class PrefillLoad:
    def __init__(self) -> None:
        self.observed: PrefillObserved | None = None
        """None if the server has no prefill groups."""
        self._busy: deque[tuple[float, float]] = deque()

    def add(self, now: float, reports: Sequence[PrefillReport]) -> None:
        busy = self._busy
        if not reports:
            self.observed = PrefillObserved()
            busy.clear()
            return
        busy.append((now, fmean(each.busy for each in reports)))
        while now - busy[0][0] >= _MEMORY_S:
            busy.popleft()
        mean = round(fmean(share for _, share in busy), 2)
        self.observed = PrefillObserved(len(reports), mean, sum(each.prompts for each in reports))

    def holds_up_the_queue(self, shortage: Shortage | None) -> bool:
        """`shortage` is what the decode ranks run out of. Cuts do free slots and KV blocks."""
        if self.observed is None:
            return False
        if not self.observed.ranks:
            return shortage == "budget"
        # The mean follows a burst too slowly to prevent its first cuts.
        is_full = self.observed.busy >= _TOO_BUSY or self._busy[-1][1] >= _FULL_NOW
        return is_full and shortage in ("budget", None)
