"""Send a prompt to the rank that has most of it cached, unless that rank is much busier."""

from collections.abc import Sequence
from typing import NamedTuple

from cluster.routing.choice import least_loaded
from cluster.routing.load import TOKENS_PER_REQUEST
from cluster.routing.prefixes import Match

_SLACK_TOKENS = 4 * TOKENS_PER_REQUEST
_PREFILL_WEIGHT = 12
"""A needless prefill delays its own request and the rest of the batch, and evicts prefixes."""
_MOST_REQUESTS_AHEAD = 64
"""A rank that is further ahead may have no slot left, and a request would wait out a chain."""


class Candidate(NamedTuple):
    id: str
    load: int
    match: Match
    requests: int = 0
    """Those of the same account that this pool has open there, such as a prompt's other choices."""


def choose(candidates: Sequence[Candidate], turn: int) -> Candidate:
    """The lightest of the ranks with the longest prefix cached. Ties rotate with `turn`."""
    return least_loaded(_with_most_cached(_not_too_busy(candidates)), lambda each: each.load, turn)


def _not_too_busy(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The ranks that may take the request.

    A rank may be ahead of the lightest by a few requests, and by the prefill that it saves. A
    prefix that many prompts share is worth copying elsewhere, so they divide that allowance.
    """
    most_requests = min(each.requests for each in candidates) + _MOST_REQUESTS_AHEAD
    candidates = [each for each in candidates if each.requests <= most_requests]
    lightest = min(candidates, key=lambda each: (each.load, -each.match.tokens))

    def allowance(match: Match) -> float:
        saved = max(0, match.tokens - lightest.match.tokens)
        return (_SLACK_TOKENS + _PREFILL_WEIGHT * saved) / match.prompts

    return [each for each in candidates if each.load - lightest.load <= allowance(each.match)]


def _with_most_cached(candidates: Sequence[Candidate]) -> list[Candidate]:
    most = max(each.match.tokens for each in candidates)
    return [each for each in candidates if each.match.tokens == most]
