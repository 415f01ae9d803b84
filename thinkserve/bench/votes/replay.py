"""What a vote would have answered, spent and waited for, on recorded samples.

Samples run side by side at one speed, so time is counted in tokens.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

from deployments.adaptive.votes.rule import Ballot, VoteRule

IsSame = Callable[[str, str], bool]


@dataclass(frozen=True, slots=True)
class Run:
    """One sample of a problem."""

    answer: str
    tokens: int
    is_right: bool
    ran_out: bool = False


class VoteOutcome(NamedTuple):
    winner: Run | None
    """None if no sample had an answer."""
    tokens: int
    latency: int
    started: int


def replay_vote(runs: Sequence[Run], rule: VoteRule, is_same: IsSame) -> VoteOutcome:
    """Start `runs` in order, as the server would. An aborted one pays for what it has made."""
    ballot = Ballot(len(runs), rule, is_same)
    running: list[tuple[int, int]] = []  # When each ends, and its number.
    now = started = tokens = 0
    while not ballot.is_decided:
        while len(running) < ballot.wanted:
            heappush(running, (now + runs[started].tokens, started))
            started += 1
        end, index = running[0]
        tokens += (end - now) * len(running)
        now = heappop(running)[0]
        ballot.add(runs[index].answer, index, ran_out=runs[index].ran_out)
    winner = None if ballot.winner is None else runs[ballot.winner]
    return VoteOutcome(winner, tokens, now, started)


def plain_majority(runs: Sequence[Run], is_same: IsSame) -> VoteOutcome:
    """Run them all to their ends, as a client does with `n`. Ties are broken as in a vote."""
    runs = sorted(runs, key=lambda run: run.ran_out)
    tally: Counter[str] = Counter()
    for answer, count in Counter(run.answer for run in runs if run.answer).items():
        tally[next((each for each in tally if is_same(each, answer)), answer)] += count
    leader = max(tally, key=tally.__getitem__, default=None)
    winner = next((run for run in runs if run.answer == leader), None)
    lengths = [run.tokens for run in runs]
    return VoteOutcome(winner, sum(lengths), max(lengths), len(runs))
