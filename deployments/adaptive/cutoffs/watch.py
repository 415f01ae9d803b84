"""Apply the cutoff rules to one chain as it grows."""

import time
from collections.abc import Callable

from cluster.messages import ExitReason
from cluster.stream import GenerationRequest
from deployments.adaptive.chain import Chain
from deployments.adaptive.cutoffs.deadline import Pace, is_time_to_answer
from deployments.adaptive.cutoffs.repetition import Repetition
from deployments.adaptive.cutoffs.token_limit import tokens_for_answer
from deployments.adaptive.under_load import UnderLoad


class Cutoffs:
    """The earliest position at which a rule closes the thinking, and which rule that is."""

    def __init__(
        self,
        chain: Chain,
        limit: int,
        answer_reserve: int,
        deadline: float | None,
        is_cut_for_load: Callable[[], bool] = lambda: False,
    ) -> None:
        self._chain, self._limit = chain, limit
        self._is_cut_for_load = is_cut_for_load
        self._reserve = tokens_for_answer(limit, answer_reserve)
        self._deadline = deadline if self._reserve else None
        self._pace, self._repetition = Pace(), Repetition(chain.is_word)
        self._began_at = 0.0
        self._due_at = limit - self._reserve
        self._reason: ExitReason = "max_tokens"

    @classmethod
    def of(
        cls, request: GenerationRequest, chain: Chain, limit: int, load: UnderLoad | None = None
    ) -> "Cutoffs":
        options = request.adaptive
        assert options is not None  # Other requests bypass the loop.
        if options.audit and options.audit.is_shadow:
            return _NoCutoffs(chain, limit, 0, None)
        is_cut = load.must_close if load else lambda: False
        return cls(chain, limit, options.answer_reserve, request.deadline, is_cut)

    def follow(self, step_at: float, new_tokens: int) -> None:
        """Call this after each step has been added to the chain."""
        chain = self._chain
        if chain.end is not None or not chain.has_markers:
            return
        if (position := self._repetition.find(chain.token_ids)) is not None:
            self._close_by(position, "loop")
        if self._is_cut_for_load():
            self._close_by(len(chain.token_ids), "load")
        if self._deadline is not None:
            now = time.time()
            self._began_at = self._began_at or now
            self._pace.record(step_at, new_tokens)
            left, spent = self._deadline - now, now - self._began_at
            if is_time_to_answer(left, spent, self._reserve, self._pace):
                self._close_by(len(chain.token_ids), "deadline")
                chain.is_over = True  # There is no time to wait for a probe.

    def reason_at(self, position: int) -> ExitReason | None:
        chain = self._chain
        is_due = (
            position >= self._due_at
            and chain.is_between_markers(position)
            and not chain.splits_character(position)
            and position + len(chain.closing(position)) < self._limit
        )
        return self._reason if is_due else None

    def _close_by(self, position: int, reason: ExitReason) -> None:
        if position < self._due_at:
            self._due_at, self._reason = position, reason


class _NoCutoffs(Cutoffs):
    def follow(self, step_at: float, new_tokens: int) -> None:
        """Nothing is watched for, and with no reserve the limit is never near."""
