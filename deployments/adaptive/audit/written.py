"""The answers that audits wrote after a cut, and what they add to the count of a probe's box.

A client gets such an answer, not the box. Only a sample is written, so their share of further
changes and their mean length correct every exit at a probe.
"""

from dataclasses import astuple, dataclass, field

import numpy as np

from cluster.messages import WrittenAnswer
from deployments.adaptive.audit.calibration import audits_since_a_shift
from deployments.adaptive.audit.recent import Correction

_WINDOW = 400
_DOUBTED = 20
"""Short answers raise the saving only as their number outweighs this. Long ones count at once."""


@dataclass
class WrittenCounts:
    answers: int = 0
    unfinished: int = 0
    """Those that found no spare capacity in time, or failed. They correct no bound."""
    changed: int = 0
    """Those that differ from the full run's answer, though the probe's box did not."""
    mended: int = 0
    """The reverse. They are shown, but never loosen a threshold."""
    extra_tokens: int = 0
    computed: int = 0

    def __add__(self, other: "WrittenCounts") -> "WrittenCounts":
        return WrittenCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@dataclass
class Written:
    counts: WrittenCounts = field(default_factory=WrittenCounts)
    _changed: list[bool] = field(default_factory=list)
    """For the latest whose box was right. An unfinished answer displaces none of them."""
    _extra_tokens: list[int] = field(default_factory=list)

    def add(self, answer: WrittenAnswer) -> None:
        counts = self.counts
        counts.computed += answer.tokens + answer.prefill
        # The longest are the likeliest to run out of time, and must not go uncharged for that.
        if answer.is_changed is not None or answer.extra_tokens > 0:
            self._extra_tokens = [*self._extra_tokens[1 - _WINDOW :], answer.extra_tokens]
        if answer.is_changed is None:
            counts.unfinished += 1
            return
        counts.answers += 1
        counts.extra_tokens += answer.extra_tokens
        if answer.is_box_changed:
            counts.mended += not answer.is_changed
        else:
            counts.changed += answer.is_changed
            self._changed = [*self._changed[1 - _WINDOW :], answer.is_changed]

    @property
    def correction(self) -> Correction:
        changed, extra = np.array(self._changed, bool), np.array(self._extra_tokens or [0])
        changed = changed[-(audits_since_a_shift(changed, 1) or _WINDOW) :]
        return Correction(
            float(changed.sum() / max(1, len(changed))),
            len(changed),
            float(max(extra.mean(), extra.sum() / (len(extra) + _DOUBTED))),
            float(extra.var() / len(extra)),
        )
