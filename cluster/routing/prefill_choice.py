"""Choose between a prefill group and the decode rank itself, by how fast each has been."""

from collections import deque
from statistics import median
from typing import Literal, NamedTuple

from cluster.stream import Delta

Side = Literal["remote", "local"]

_SAMPLES = 5
_GUESSED_TOKENS_PER_S = 5000
_REMOTE_MARGIN = 1.25
"""A local prefill also slows its group's streams, so a near tie goes to the prefill group."""
_LEAST_PATIENCE_S, _PATIENCE = 30, 3


class Work(NamedTuple):
    """What a rank would have to compute before a prompt's first token."""

    ahead: int
    own: int


class PrefillChoice:
    def __init__(self) -> None:
        self._tokens_per_s: dict[Side, deque[float]] = {
            "remote": deque(maxlen=_SAMPLES),
            "local": deque(maxlen=_SAMPLES),
        }

    def learn(self, side: Side, first: Delta) -> None:
        """Take the first delta of a long prompt. Its last event is when it was scheduled."""
        stats, events = first.output.prefill_stats, first.output.events
        if events and (seconds := first.timestamp - events[-1].timestamp) > 0:
            self._tokens_per_s[side].append(stats.num_computed_tokens / seconds)

    def prefers_remote(self, remote: Work, local: Work) -> bool:
        """An idle rank always gets the prompt, which also corrects a pace that is out of date."""
        remote_s, local_s = self._seconds("remote", remote), self._seconds("local", local)
        return not remote.ahead or remote_s <= _REMOTE_MARGIN * local_s

    def patience_s(self, remote: Work) -> float:
        """How long to wait for a prefill rank, which may hang with its link open."""
        return _LEAST_PATIENCE_S + _PATIENCE * self._seconds("remote", remote)

    def _seconds(self, side: Side, work: Work) -> float:
        """A side that has not been timed is taken to be as fast as the other."""
        known = self._tokens_per_s
        samples = known[side] or known["remote"] or known["local"] or [_GUESSED_TOKENS_PER_S]
        return sum(work) / median(samples)
