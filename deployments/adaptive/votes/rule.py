"""The rule of a vote: how many samples to run, when to stop, and which answer wins.

The server and `thinkserve bench votes` both drive a `Ballot`:

    while not ballot.is_decided:
        start samples, numbered from 0, until `ballot.wanted` are running
        ballot.add(answer, index) for the next one that finishes
    abort the rest, and reply with sample `ballot.winner`
"""

from bisect import insort
from collections.abc import Callable
from operator import eq, itemgetter
from typing import Literal

VoteRule = Literal["lead", "exact"]
"""`lead` starts few samples and adds more on disagreement. `exact` starts them all, and always
gives the answer of the full majority."""

_LEAD = 3
"""An answer that is this many votes ahead of every other one can end the vote."""
_FIRST_TRIES = _LEAD + 1
"""If this many samples end without an answer, and none with one, no more are started."""

_Rank = tuple[bool, int]
"""Whether a sample ran out of tokens, and its number. Lower is better."""


class Ballot:
    """The state of one vote among at most `votes` samples.

    Of two answers with as many votes, the one with the best-ranked sample wins. Samples rank by
    number, except that those that ran out of tokens come last. Finishing order would favour short
    samples, and would differ from one run to the next.
    """

    def __init__(
        self,
        votes: int,
        rule: VoteRule = "lead",
        is_same: Callable[[str, str], bool] = eq,
    ) -> None:
        if votes < 1:
            raise ValueError(f"a vote needs at least one sample, not {votes}")
        self._votes, self._rule, self._is_same = votes, rule, is_same
        self._answers: dict[int, str] = {}
        self._spellings: dict[str, list[_Rank]] = {}
        self._compared: dict[tuple[str, ...], bool] = {}
        self._groups: list[list[_Rank]] = []
        """The samples that give each answer, with the best first. The leader's group is first."""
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
            insort(self._spellings.setdefault(answer, []), (ran_out, index))
            self._regroup()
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
        """The best-ranked sample that gives the leading answer. None if all are blank."""
        return self._groups[0][0][1] if self._groups else None

    @property
    def leader(self) -> str:
        """The leading answer, as `winner` spells it. Empty if no sample has given one."""
        return next(iter(self.tally), "")

    @property
    def tally(self) -> dict[str, int]:
        """The votes for each answer, the leader's first."""
        return {self._answers[group[0][1]]: len(group) for group in self._groups}

    def _regroup(self) -> None:
        # `5` is the same as `5 cm` and as `5 m`, though those two differ. Grouping in the order of
        # rank keeps the tally from depending on which of them finished first.
        groups: dict[str, list[_Rank]] = {}
        for spelling, samples in sorted(self._spellings.items(), key=itemgetter(1)):
            first = next((each for each in groups if self._are_same(each, spelling)), spelling)
            groups[first] = groups.get(first, []) + samples
        self._groups = sorted(groups.values(), key=len, reverse=True)

    def _are_same(self, *pair: str) -> bool:
        if pair not in self._compared:
            self._compared[pair] = self._is_same(*pair)
        return self._compared[pair]

    def _plan(self) -> None:
        if self._cannot_be_overtaken() or (self._rule == "lead" and self._has_safe_lead()):
            self.is_decided = True
            return
        goal = self._votes if self._rule == "exact" else self._worth_starting()
        self.started = max(self.started, min(goal, self._votes))
        self.is_decided = self.started == self.finished

    def _worth_starting(self) -> int:
        """How many samples the `lead` rule would have started by now."""
        ahead, second, *_ = *map(len, self._groups), 0, 0
        lead, left = ahead - second, self._votes - self.finished
        needed = max(0, min(_LEAD - lead, (left - lead) // 2 + 1))
        # Spares hide the wait for a slow sample, and each dissent or blank foretells another. A
        # small vote needs a bare majority, so it would abort most of its spares.
        spares = 1 + self.finished - ahead if self._votes >= 2 * _LEAD else 0
        # Each answer earns two more tries. Samples that ran out of tokens earn some too, as they
        # are ordinary on a hard problem, where the next one may well finish.
        answered = sum(map(len, self._groups))
        tries = _FIRST_TRIES + 2 * answered + min(self._ran_out, _FIRST_TRIES)
        return min(self.finished + needed + spares, tries)

    def _has_safe_lead(self) -> bool:
        """Whether the leader is far enough ahead, for a reason other than finishing first.

        Short samples finish first, and they are often wrong in the same way. A sample's number
        says nothing of its length. So the lead must also hold among samples 0 to some k, with each
        of those that is still running counted against it.
        """
        ahead, second, *_ = *map(len, self._groups), 0, 0
        if ahead - second < _LEAD:
            return False
        leading, *rivals = ([index for _, index in group] for group in self._groups)
        # Most votes are unanimous, and waiting for their slowest sample would delay them all.
        forgiven = 0 if rivals else 1
        for support, last in enumerate(sorted(leading)[_LEAD - 1 :], start=_LEAD):
            against = max((sum(index < last for index in rival) for rival in rivals), default=0)
            running = sum(index not in self._answers for index in range(last))
            if support - against - running + forgiven >= _LEAD:
                return True
        return False

    def _cannot_be_overtaken(self) -> bool:
        """Whether the leader would win even if every remaining sample joined the runner-up."""
        if not self._groups:
            return False
        leading, left = self._groups[0], self._votes - self.finished
        rival = self._groups[1] if len(self._groups) > 1 else []
        if (margin := len(leading) - len(rival) - left) != 0:
            return margin > 0
        return leading[0] < min([*rival[:1], (False, self._first_unfinished())])

    def _first_unfinished(self) -> int:
        return next(index for index in range(self._votes + 1) if index not in self._answers)
