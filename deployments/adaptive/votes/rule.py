"""The rule of a vote: how many samples to run, when to stop, and which answer wins.

The server and `thinkserve bench votes` both drive a `Ballot`:

    while not ballot.is_decided:
        start samples, numbered from 0, until `ballot.wanted` are running
        ballot.add(answer, index) for the next one that finishes
    abort the rest, and reply with sample `ballot.winner`
"""

import operator
from collections.abc import Callable
from typing import Literal

VoteRule = Literal["lead", "exact"]
"""`lead` starts few samples and adds more on disagreement. `exact` starts them all, and always
gives the answer of the full majority."""

_LEAD = 3
"""An answer that is this many votes ahead of every other one ends the vote."""
_FIRST_TRIES = _LEAD + 1
"""If this many samples end without an answer, and none with one, no more are started."""


class Ballot:
    """The state of one vote among at most `votes` samples.

    Of two answers with as many votes, the one with the lowest-numbered sample wins. Finishing
    order would favour short samples, and would differ from one run to the next.
    """

    def __init__(
        self,
        votes: int,
        rule: VoteRule = "lead",
        is_same: Callable[[str, str], bool] = operator.eq,
    ) -> None:
        if votes < 1:
            raise ValueError(f"a vote needs at least one sample, not {votes}")
        self._votes, self._rule, self._is_same = votes, rule, is_same
        self._answers: dict[int, str] = {}
        self._groups: list[list[int]] = []
        """The samples that give each answer, in rising order. The leader's come first."""
        self._ran_out = 0
        self.started = 0
        """Samples 0 to `started - 1` should have been started by now."""
        self.is_decided = False
        self._plan()

    def add(self, answer: str, index: int | None = None, *, ran_out: bool = False) -> None:
        """Count the answer of sample `index`, by default the lowest one that has not finished.

        An empty `answer` is a blank, which does not vote. `ran_out` says that the sample reached
        its token limit. A sample that ends after the decision is not counted.
        """
        if self.is_decided:
            return
        if index is None:
            index = self._first_unfinished()
        if index in self._answers or not 0 <= index < self.started:
            raise ValueError(f"sample {index} is not running")
        self._answers[index] = answer
        if answer:
            self._count(answer, index)
        else:
            self._ran_out += ran_out
        self._plan()

    @property
    def wanted(self) -> int:
        """How many samples should be running now. Only the decision ever aborts one."""
        return 0 if self.is_decided else self.started - self.finished

    @property
    def finished(self) -> int:
        return len(self._answers)

    @property
    def winner(self) -> int | None:
        """The lowest-numbered sample that gives the leading answer. None if all are blank."""
        return self._groups[0][0] if self._groups else None

    @property
    def leader(self) -> str:
        """The leading answer, as `winner` spells it. Empty if no sample has given one."""
        return self._answers[self._groups[0][0]] if self._groups else ""

    @property
    def tally(self) -> dict[str, int]:
        """The votes for each answer, the leader's first."""
        return {self._answers[group[0]]: len(group) for group in self._groups}

    def _count(self, answer: str, index: int) -> None:
        for group in self._groups:
            if answer == (other := self._answers[group[0]]) or self._is_same(answer, other):
                group.append(index)
                group.sort()
                break
        else:
            self._groups.append([index])
        self._groups.sort(key=lambda group: (-len(group), group[0]))

    def _plan(self) -> None:
        ahead, second = ([len(group) for group in self._groups[:2]] + [0, 0])[:2]
        lead = ahead - second
        if self._cannot_be_overtaken() or (self._rule == "lead" and lead >= _LEAD):
            self.is_decided = True
            return
        if self._rule == "exact":
            self.started = self._votes
        else:
            answered = sum(map(len, self._groups))
            needed = min(_LEAD - lead, (self._votes - self.finished - lead) // 2 + 1)
            spare = 1 + self.finished - ahead if self._votes >= 2 * _LEAD else 0
            worth_trying = _FIRST_TRIES + 2 * answered + min(self._ran_out, _FIRST_TRIES)
            goal = min(self.finished + needed + spare, worth_trying, self._votes)
            self.started = max(self.started, goal)
        self.is_decided = self.started == self.finished

    def _cannot_be_overtaken(self) -> bool:
        if not self._groups:
            return False
        leading, left = self._groups[0], self._votes - self.finished
        rival = self._groups[1] if len(self._groups) > 1 else []
        if (margin := len(leading) - len(rival) - left) != 0:
            return margin > 0
        return leading[0] < min([*rival[:1], self._first_unfinished()])

    def _first_unfinished(self) -> int:
        return next(index for index in range(self._votes + 1) if index not in self._answers)
