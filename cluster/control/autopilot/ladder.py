"""Think less while requests queue: first looser thresholds, then a cap on the thinking.

A request whose thinking is cut keeps its slot until it has written its answer, so the queue answers
late. A cap that followed the wait would overshoot, and swing. So it comes down only far enough to
free one slot for each request that is late, and the slots that are on their way count.
"""

import math
from collections.abc import Mapping, Sequence
from typing import get_args

from cluster.messages import Chains, Cut, Effort

LOWEST_CAP: Mapping[Effort, int] = {"light": 8192, "medium": 2048, "heavy": 128}
_EFFORTS: tuple[Effort | None, ...] = (None, *get_args(Effort))

_CLEAR, _LATE = 0.1, 0.4
"""Waits in the queue, as shares of the target."""
_STAY_S, _STAY_BEFORE_RISING_S = 2, 8
_LEAST_FALL, _MOST_FALL, _RISE = 0.95, 0.7, 1.1


def is_allowed(cut: Cut, max_effort: Effort | None) -> bool:
    lowest = LOWEST_CAP[max_effort] if max_effort else math.inf
    is_mild_enough = _EFFORTS.index(cut.effort) <= _EFFORTS.index(max_effort)
    return is_mild_enough and (cut.thinking_cap or math.inf) >= lowest


class Ladder:
    def __init__(self, cut: Cut | None = None) -> None:
        self.cut = cut or Cut()
        self._moved_at = self._queued_at = self._late_at = -math.inf

    def follow(
        self,
        now: float,
        queued_s: Sequence[float],
        chains: Chains,
        target_s: float | None,
        max_effort: Effort | None,
    ) -> str:
        """Move `cut`, and return the reason to give if it has changed."""
        if target_s is None or max_effort is None or not is_allowed(self.cut, max_effort):
            self.cut = Cut()
            return "the settings no longer allow it"
        if max(queued_s, default=0) > _CLEAR * target_s:
            self._queued_at = now
        elif now - self._queued_at >= _STAY_S:
            self.cut = Cut()
            return "the queue has cleared"

        late_s = _LATE * target_s
        if late := sum(wait_s > late_s for wait_s in queued_s):
            self._late_at = now
            if late > chains.cut and chains.lengths and now - self._moved_at >= _STAY_S:
                self._move(now, self._harder(late - chains.cut, chains, max_effort))
        elif now - max(self._moved_at, self._late_at) >= _STAY_BEFORE_RISING_S:
            self._move(now, self._milder(chains))
        return f"{late} of {len(queued_s)} queued requests have waited over {1000 * late_s:g} ms"

    def _move(self, now: float, cut: Cut) -> None:
        if cut != self.cut:
            self.cut, self._moved_at = cut, now

    def _harder(self, slots: int, chains: Chains, max_effort: Effort) -> Cut:
        effort, cap = self.cut.effort, self.cut.thinking_cap
        if effort != max_effort:
            return Cut(_EFFORTS[_EFFORTS.index(effort) + 1], cap)
        longest = sorted(chains.lengths, reverse=True)[:slots]
        enough = max(longest[-1], _MOST_FALL * longest[0])
        lower = min(enough, _LEAST_FALL * (cap or math.inf))
        return Cut(effort, max(int(lower), LOWEST_CAP[max_effort]))

    def _milder(self, chains: Chains) -> Cut:
        effort, cap = self.cut.effort, self.cut.thinking_cap
        if cap is None:
            return Cut(_EFFORTS[max(0, _EFFORTS.index(effort) - 1)])
        is_out_of_reach = _MOST_FALL * cap > max(chains.lengths, default=0)
        return Cut(effort, None if is_out_of_reach else int(_RISE * cap))
