"""The stop rules. To add your own, subclass `Method` and name it by import path."""

import inspect
import math
import operator
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, repeat, takewhile
from statistics import fmean
from typing import ClassVar

from cluster.messages import LoopOptions, Probe
from deployments.adaptive.reading.short import BOX, asks_for_box, read_answer, same_answer
from deployments.adaptive.reading.structured import may_open_a_call, read_calls, read_json


def is_second_thought(token: str) -> bool:
    return token.strip() == "Wait"


class Method(ABC):
    """Says where to probe and when to stop. It holds no state and must not block."""

    default_prompt: ClassVar[str] = "\n**Final Answer**\n\\boxed"
    is_rationed: ClassVar[bool] = True
    """Whether probes may compute only a small share of the output's tokens, and thin out while
    they are unsure. Otherwise only the ceiling for all requests applies. See `Schedule`."""
    longest_probe: ClassVar[int] = 20
    """The most tokens that a probe generates."""
    advance: ClassVar[int] = 0
    """The probe tokens that a request may spend ahead of its ration."""

    def __init__(self, options: LoopOptions) -> None:
        self.options = options

    def is_probe_point(self, before: str, upcoming: str, waited: int) -> bool:
        """Whether to probe between the text `before` and the `upcoming` token.

        Called for each token once a probe is due. The last probe was `waited` tokens ago.
        """
        if is_second_thought(upcoming):
            return True
        return waited >= 2 * self.options.token_interval and before.endswith("\n\n")

    def has_seen_enough(self, probe: Probe) -> bool:
        """Whether the reply so far, `probe`, is enough, so that its generation can stop."""
        is_boxed = asks_for_box(self.options.prompt)  # Only a boxed answer has a clear end.
        if not (is_boxed and probe.answer):
            return False
        # A word after the box, such as "Wait", shows that the model will not close its thinking.
        thinks_on = probe.text.rpartition("}")[2].lstrip()[:1].isalpha()
        return thinks_on or not self.options.must_close_thinking

    @abstractmethod
    def confidence(self, probes: Sequence[Probe]) -> float:
        """The confidence in the answer of the last of `probes`, from 0 to 1."""

    def certainty(self, probes: Sequence[Probe]) -> float:
        """The confidence before repeats of the answer count. While it is low, probes thin out."""
        return self.confidence(probes)

    def is_settled(self, probes: Sequence[Probe]) -> bool:
        """Whether to stop thinking at the last of `probes`."""
        return self.confidence(probes) > self.options.threshold


class Logprob(Method):
    """Stop when the geometric mean of the probe's token probabilities passes the threshold."""

    def confidence(self, probes: Sequence[Probe]) -> float:
        probe = probes[-1]
        # After a bare `\boxed` the first token holds the brace. Several tokens can spell that, so
        # its probability says nothing about the answer.
        logprobs = probe.logprobs[1:] if self.options.prompt.endswith(BOX) else probe.logprobs
        if self.options.ignores_closing_brace and asks_for_box(self.options.prompt):
            logprobs = logprobs[:-1]  # The reply's last token is the closing brace.
        if not probe.answer or not logprobs:
            return 0.0
        if self.options.must_close_thinking and not probe.closed_thinking:
            return 0.0
        return math.exp(fmean(logprobs))


class Agreement(Logprob):
    """As `Logprob`, but for an answer given n times in a row, 1 - confidence is divided by n²."""

    # Without a limit on n, any guess would pass the threshold if it were repeated often enough.
    LONGEST_STREAK = 8

    def confidence(self, probes: Sequence[Probe]) -> float:
        if (certainty := self.certainty(probes)) == 0:
            return 0.0
        return 1 - (1 - certainty) / streak(probes[-self.LONGEST_STREAK :]) ** 2

    def certainty(self, probes: Sequence[Probe]) -> float:
        return super().confidence(probes)


class Answer(Logprob):
    """Stop when the answer's own tokens are likely enough, whatever punctuation is round them.

    An answer that has come three times in a row counts at face value. For one that has come n
    times, 1 - confidence is multiplied by (3/n)².
    """

    FACE_VALUE_STREAK = 3

    def confidence(self, probes: Sequence[Probe]) -> float:
        if (certainty := self.certainty(probes)) == 0:
            return 0.0
        return _after_repeats(certainty, streak(probes[-Agreement.LONGEST_STREAK :]))

    def certainty(self, probes: Sequence[Probe]) -> float:
        own = _logprobs_of_answer(probes[-1], self.options.prompt)
        # Where the model must close its thinking, the tokens after the answer make that choice.
        is_whole_reply = self.options.must_close_thinking or not own
        return super().confidence(probes) if is_whole_reply else math.exp(sum(own))


def _logprobs_of_answer(probe: Probe, prompt: str) -> list[float]:
    """A token that runs past the answer's end, as `)}` does, counts only if it is the only one."""
    text = "".join(probe.tokens)
    if not (answer := probe.answer and read_answer(prompt, text)):
        return []
    start = text.find(answer)
    ends = zip(accumulate(map(len, probe.tokens)), probe.logprobs, strict=False)
    from_start = [(end, logprob) for end, logprob in ends if end > start]
    inside = [logprob for end, logprob in from_start if end <= start + len(answer)]
    return inside or [logprob for _, logprob in from_start[:1]]


class Prompting(Method):
    """Dynasor's rule: stop when the last `window` probes agree and none of them hedges."""

    default_prompt = (
        "... Oh, I suddenly got the answer to the whole problem, **Final Answer**\n\n\\[ \\boxed{"
    )
    is_rationed = False

    HEDGE = re.compile(r"\b(?:wait|hold|but|okay|no|hmm)\b", re.IGNORECASE)

    def is_probe_point(self, before: str, upcoming: str, waited: int) -> bool:
        return True

    def has_seen_enough(self, probe: Probe) -> bool:
        return False  # Read on, because a hedge such as "wait" comes after the answer.

    def confidence(self, probes: Sequence[Probe]) -> float:
        """The share of the window that is filled by the latest run of equal, unhedged answers."""
        recent = probes[-self.options.window :]
        unhedged = takewhile(lambda probe: not self.HEDGE.search(probe.text), reversed(recent))
        return min(streak(recent), len(list(unhedged))) / self.options.window

    def is_settled(self, probes: Sequence[Probe]) -> bool:
        return self.confidence(probes) == 1


class WholeAnswer(Method):
    """For tool calls and JSON. The probe closes the thinking, and reads all that the model writes.

    The answer is settled when two probes in a row give it, and its tokens are likely enough.
    Repeats count as in `Answer`.
    """

    longest_probe = 256
    advance = 128

    def is_probe_point(self, before: str, upcoming: str, waited: int) -> bool:
        return is_second_thought(upcoming) or before.endswith("\n\n")

    def is_worth_reading_on(self, reply: str) -> bool:
        return self.options.kind == "json" or may_open_a_call(reply)

    def read(self, reply: str) -> str:
        """The answer in a reply that the model has ended."""
        if self.options.kind == "json":
            return read_json(reply)
        return read_calls(reply, self.options.tool_defaults)

    def confidence(self, probes: Sequence[Probe]) -> float:
        repeats = streak(probes[-Agreement.LONGEST_STREAK :], operator.eq)
        return _after_repeats(self.certainty(probes), repeats) if repeats >= 2 else 0.0

    def certainty(self, probes: Sequence[Probe]) -> float:
        probe = probes[-1]
        if not probe.answer:
            return 0.0
        # Punctuation counts here: a comma in the place of a brace means another argument.
        pairs = zip(probe.tokens or repeat(""), probe.logprobs, strict=False)
        return math.exp(sum(logprob for token, logprob in pairs if not token.isspace()))


def _after_repeats(certainty: float, repeats: int) -> float:
    return max(0.0, 1 - (1 - certainty) * (Answer.FACE_VALUE_STREAK / repeats) ** 2)


def streak(probes: Sequence[Probe], is_same: Callable[[str, str], bool] = same_answer) -> int:
    """How many probes in a row, counting back from the last, gave the same answer."""
    for length, probe in enumerate(reversed(probes)):
        if not probe.answer or not is_same(probe.answer, probes[-1].answer):
            return length
    return len(probes)


METHODS: dict[str, type[Method]] = {
    "answer": Answer,
    "logprob": Logprob,
    "agreement": Agreement,
    "prompting": Prompting,
}


def method_for(options: LoopOptions) -> Method:
    is_whole = options.kind in ("tool_call", "json")
    return (WholeAnswer if is_whole else load_method(options.method))(options)


def load_method(name: str) -> type[Method]:
    """The built-in method `name`, or the class at the import path `package.module:Class`."""
    if name in METHODS:
        return METHODS[name]
    try:
        method = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{name!r} is not one of {', '.join(METHODS)}, and cannot be imported: {error}"
        ) from error
    if not (inspect.isclass(method) and issubclass(method, Method)):
        raise ValueError(f"{name!r} is not a subclass of {Method.__module__}.Method")
    if inspect.isabstract(method):
        raise ValueError(f"{name!r} must define {', '.join(sorted(method.__abstractmethods__))}")
    return method
