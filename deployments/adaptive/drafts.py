"""How sure a draft is. A draft is the answer that the model writes with no thinking at all.

The live loop, the audit and `bench replay` all judge a draft by this code.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from cluster.messages import Draft, LoopOptions, Probe
from deployments.adaptive.methods import Answer
from deployments.adaptive.reading.final import answer_of, is_unchanged
from deployments.adaptive.reading.structured import is_call_marker, is_only_calls, may_open_a_call

LONGEST_DRAFT = 512
"""In tokens. The client gets nothing while a draft is written, and a long one saves little."""
DRAFT_THRESHOLDS = (0.9999, 0.999, 0.99, 0.98, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5)
"""Those that an audit scores, from the strictest."""

_SAYS_SOMETHING = re.compile(r'[^\s{\[":]')
"""Layout has many spellings, so its odds mean nothing. But a comma or a closing bracket decides
whether another argument or item follows, and that is where most drafts go wrong."""
_LIKELIER_THAN_NOT = 0.5


def closing_text(end_marker: str, before: str) -> str:
    """What follows the text `before` to make an empty thinking block, as chat templates do."""
    return ("\n" if before.endswith("\n") else "\n\n") + end_marker


class DraftJudge:
    """Follows a draft token by token, so that an unsure one is dropped as soon as that shows.

    A call or an object is as sure as the least sure token of its names and values. A short answer
    comes with its working, after which the model is sure of any result. So it is first asked for a
    bare `guess`. The draft is as sure as that guess, and must arrive at the same answer.
    """

    def __init__(self, options: LoopOptions, guess: Probe | None = None) -> None:
        self._options, self._kind, self._guess = options, options.kind, guess
        self._awaits_call = options.kind == "tool_call"
        self.confidence = 1.0
        self._confidences: list[float] = []
        if options.kind == "short":
            self.confidence = Answer(options).certainty([guess]) if guess else 0.0
            if guess and guess.cost:
                self._confidences = [1.0] * (guess.cost - 1) + [self.confidence]

    def add(self, token: str, logprob: float) -> None:
        if self._awaits_call and token.strip():
            # A call that was only drawn by chance, against the model's own odds, is never kept.
            self._awaits_call = False
            if not may_open_a_call(token) or math.exp(logprob) <= _LIKELIER_THAN_NOT:
                self.confidence = 0.0
        if self._kind != "short" and _SAYS_SOMETHING.search(token) and not is_call_marker(token):
            self.confidence = min(self.confidence, math.exp(logprob))
        self._confidences.append(self.confidence)

    def verdict(self, reply: str | None) -> Draft:
        """`reply` is the text after the thinking, or None if the model did not get to its end."""
        answer = "" if reply is None else _answer_in(self._options, reply)
        if self._guess and not is_unchanged("short", self._guess.answer, answer):
            answer = ""
        return Draft(tuple(self._confidences), answer)


def judge_recorded(options: LoopOptions, guess: Probe | None, reply: Probe | None) -> Draft:
    """The verdict on a draft that was written earlier. `reply.closed_thinking` says it ended."""
    judge = DraftJudge(options, guess)
    for token, logprob in zip(reply.tokens, reply.logprobs, strict=True) if reply else ():
        judge.add(token, logprob)
    draft = judge.verdict(reply.text if reply and reply.closed_thinking else None)
    return replace(draft, prefill=sum(each.prefill for each in (guess, reply) if each))


def is_kept(draft: Draft, threshold: float) -> bool:
    return bool(draft.answer) and draft.confidences[-1] > threshold


def tokens_until_verdict(confidences: Sequence[float], threshold: float) -> int:
    """How many tokens a draft generates before it is kept or dropped at `threshold`."""
    unsure = (count for count, each in enumerate(confidences, start=1) if each <= threshold)
    return next(unsure, len(confidences))


def _answer_in(options: LoopOptions, reply: str) -> str:
    """Prose is no answer to a request with tools: nothing shows that it needed no thought."""
    if options.kind == "tool_call" and not is_only_calls(reply):
        return ""
    return answer_of(options.kind, reply, options.tool_defaults)
