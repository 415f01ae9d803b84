"""Count one HTTP request into its tenant's account.

Prompt and completion tokens are read from vLLM's state of each choice while it runs. At the end,
the reply's own `usage` adds what only the reply knows. So the live count never exceeds the
reply's, and no counter has to fall.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from http import HTTPStatus
from typing import Any

from vllm.exceptions import GracefulHTTPError
from vllm.v1.engine.output_processor import RequestState

from deployments.controller.tenants.service import OpenChoices, Usage
from deployments.gateway.openai.unfinished_thinking import ThinkingMarkers
from deployments.gateway.tenants.account import TenantAccount
from deployments.gateway.votes.vote import Vote


@dataclass(eq=False)
class _Prompt:
    tokens: int
    """0 for a later step of a beam search, which the reply does not count either."""
    choices: list[RequestState] = field(default_factory=list)
    unfinished: int = 0
    counted: int = 0
    """The output tokens that the account has."""
    vote: Vote | None = None
    """That of its one choice. vLLM sees only the winner's tokens, and only at the end."""

    def output_tokens(self) -> int:
        if self.vote:
            return self.vote.spent.tokens
        return sum(each.detokenizer.num_output_tokens() for each in self.choices)

    def open_choices(self) -> OpenChoices:
        if self.vote:
            return OpenChoices(*self.vote.running_and_waiting())
        waiting = min(sum(choice.is_prefilling for choice in self.choices), self.unfinished)
        return OpenChoices(self.unfinished - waiting, waiting)

    def cached_tokens(self) -> int:
        cached = self.choices[0].queue.cached_tokens
        if cached is None:  # No output has been read yet.
            begun = (each.num_cached_tokens for each in self.choices if not each.is_prefilling)
            cached = min(begun, default=0)
        return min(cached, self.tokens)

    def reasoning_tokens(self, markers: ThinkingMarkers) -> int:
        if self.vote:
            return self.vote.spent.reasoning_tokens
        return sum(
            markers.count(each.prompt_token_ids or (), each.detokenizer.output_token_ids)
            for each in self.choices
        )


class Meter:
    """The request holds one of its tenant's `max_requests` until its last choice has ended."""

    def __init__(self, account: TenantAccount) -> None:
        self.account = account
        self.usage = Usage()
        """What this request has added to the account."""
        self.markers: ThinkingMarkers | None = None
        """Those of its model. None where a reply would have no reasoning tokens."""
        self._prompt_tokens = self._output_tokens = 0
        self._details = Usage()
        """The cached and reasoning tokens of the prompts that have been settled."""
        self._stated: Usage | None = None
        self._states_cached = False
        self._open: set[_Prompt] = set()
        self._ended: list[_Prompt] = []
        self._latest: _Prompt | None = None
        self._choices = 0
        self._beam_searches: set[str] = set()
        self._repeats_its_prompt = self._is_submitted = False
        self._holders = 1
        account.requests.add(self)

    def begin_prompt(self, beam_search: str | None, may_refuse: bool) -> None:
        """Call this just before a prompt is submitted.

        The first prompt checks the tokens again: a whole burst passes the check at the door.
        """
        if may_refuse and not self._choices and (why := self.account.refuse_for_tokens()):
            raise GracefulHTTPError(why, HTTPStatus.TOO_MANY_REQUESTS)
        self._repeats_its_prompt = beam_search in self._beam_searches
        if beam_search is not None:
            self._beam_searches.add(beam_search)

    def begin_choice(self, state: RequestState, vote: Vote | None = None) -> Callable[[], None]:
        """Returns what to call when the choice ends."""
        if self._latest is None or state.request_index == 0:
            self._latest = _Prompt(0 if self._repeats_its_prompt else state.prompt_len, vote=vote)
            self._open.add(self._latest)
            self.account.charge(self._latest.tokens)
            self.account.requests.add(self)
        self._latest.choices.append(state)
        self._latest.unfinished += 1
        self._choices += 1
        return partial(self._end_choice, self._latest)

    def end_prompt(self, is_last: bool) -> None:
        """Call this once a prompt is submitted."""
        self._is_submitted, self._latest = is_last, None

    def count(self) -> None:
        for prompt in self._open:
            self._count(prompt)

    def choices(self) -> OpenChoices:
        return reduce(OpenChoices.plus, map(_Prompt.open_choices, self._open), OpenChoices())

    def take_reply(self, prompt: int, completion: int, of_prompt: Any, of_completion: Any) -> None:
        """Take a reply's `usage`: two counts, and the details of each, which may be None."""
        cached = getattr(of_prompt, "cached_tokens", None)
        reasoning = getattr(of_completion, "reasoning_tokens", None) or 0
        self._stated = Usage(1, prompt, min(cached or 0, prompt), completion, reasoning)
        self._states_cached = cached is not None

    def hold(self) -> Callable[[], None]:
        """Keep the request open after its HTTP reply, until the returned function is called."""
        self._holders += 1
        return self.close

    def close(self) -> None:
        self._holders -= 1
        self._free_its_place()
        if not self._holders:
            self._settle()

    def _count(self, prompt: _Prompt) -> None:
        output = prompt.output_tokens()
        if output == prompt.counted:
            return
        if not prompt.counted:  # So a prompt that only waited costs nothing.
            self._prompt_tokens += prompt.tokens
        new, prompt.counted = output - prompt.counted, output
        self._output_tokens += new
        self.account.charge(new)
        if not self._beam_searches:  # Its reply counts only the beams that it returns.
            # With several choices, only the reply knows whose cached tokens it states.
            is_alone = self._choices == 1 and self._is_submitted
            cached = prompt.cached_tokens() if is_alone else 0
            self._raise_to(Usage(1, self._prompt_tokens, cached, self._output_tokens))

    def _end_choice(self, prompt: _Prompt) -> None:
        prompt.unfinished -= 1
        if not prompt.unfinished:
            self._count(prompt)
            self._open.remove(prompt)
            if not self._beam_searches:
                self._ended.append(prompt)
            self._free_its_place()
            if not self._holders and not self._open:
                self._settle()

    def _free_its_place(self) -> None:
        """Do so before the client has its reply if possible, or its next request may be refused."""
        awaits_more = self._holders and (self._beam_searches or not self._is_submitted)
        if not self._open and not awaits_more:
            self.account.requests.discard(self)

    def _settle(self) -> None:
        """A choice that is being aborted ends a little later, and then this runs again."""
        self.count()
        self._details = reduce(Usage.plus, map(self._details_of, self._ended), self._details)
        self._ended, self._latest = [], None
        still_open = () if self._beam_searches else self._open
        own = reduce(Usage.plus, map(self._details_of, still_open), self._details)
        if self._stated is not None:
            self._raise_to(self._stated if self._states_cached else self._stated.plus(own))
        elif self._output_tokens:
            self._raise_to(own.plus(Usage(1, self._prompt_tokens, 0, self._output_tokens)))

    def _details_of(self, prompt: _Prompt) -> Usage:
        markers = self.markers if self._stated is None else None
        reasoning = prompt.reasoning_tokens(markers) if markers else 0
        return Usage(cached_tokens=prompt.cached_tokens(), reasoning_tokens=reasoning)

    def _raise_to(self, usage: Usage) -> None:
        new = usage.beyond(self.usage)
        self.usage, self.account.usage = self.usage.plus(new), self.account.usage.plus(new)
