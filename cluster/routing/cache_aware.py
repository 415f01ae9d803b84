"""Send a prompt to the rank that has most of it cached, unless that rank is much busier."""

from collections.abc import Sequence
from typing import NamedTuple

from cluster.routing.choice import TOKENS_PER_REQUEST, least_loaded
from cluster.routing.prefixes import Match

_SLACK_TOKENS = 4 * TOKENS_PER_REQUEST
_PREFILL_WEIGHT = 8
"""A needless prefill delays its own request and the rest of the batch, and evicts prefixes."""


class Candidate(NamedTuple):
    id: str
    load: int
    match: Match


def choose(candidates: Sequence[Candidate], turn: int) -> Candidate:
    """Ties rotate with `turn`."""
    return least_loaded(_with_most_cached(_not_too_busy(candidates)), lambda each: each.load, turn)


def _not_too_busy(candidates: Sequence[Candidate]) -> list[Candidate]:
    """A rank may be ahead of the lightest by a few requests, and by the prefill that it saves.

    A prefix that many prompts share is worth copying elsewhere, so they divide that allowance.
    """
    lightest = min(candidates, key=lambda each: (each.load, -each.match.tokens))

    def allowance(match: Match) -> float:
        saved = max(0, match.tokens - lightest.match.tokens)
        return (_SLACK_TOKENS + _PREFILL_WEIGHT * saved) / match.prompts

    return [each for each in candidates if each.load - lightest.load <= allowance(each.match)]


def _with_most_cached(candidates: Sequence[Candidate]) -> list[Candidate]:
    most = max(each.match.tokens for each in candidates)
    return [each for each in candidates if each.match.tokens == most]
