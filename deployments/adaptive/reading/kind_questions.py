"""What the model is asked about a request whose kind is unknown, and how its replies are judged.

Each question is the start of a thought, and is read from the odds of the next word. Odds differ in
scale between models, so the bar to pass comes from fixed examples that the served model scores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_LEAST_GAP = 0.5
"""In log odds, between the examples that must pass and those that must not."""


@dataclass(frozen=True, slots=True)
class KindQuestion:
    text: str
    yes: str
    """The next words that point to one short answer."""
    no: str
    counterexamples: tuple[str, ...]
    """Requests that this question must stop."""


PLAIN_EXAMPLES = (
    "What is 23 times 19?",
    "A shop sells pens at 3 dollars each. Tom buys 4 and pays with a 20 dollar note. "
    "How much change does he get?",
    "Which metal is liquid at room temperature?",
    "¿Cuántos minutos hay en 5 horas?",
    "三角形两个内角是50度和60度，第三个角是多少度？",  # noqa: RUF001
)
"""Requests that every question must let through."""

_SUM_AND_VERSE = "What is 30% of 90? Also write a limerick about it."
_CODE_AND_RESULT = "Write a function that sums digits, and tell me its result for 492."

QUESTIONS = (
    # The sort of work: it stops writing, translation and advice.
    KindQuestion(
        "Request type (single-answer question, multi-part question, explanation, translation, "
        "coding, writing or advice):",
        yes="single Single",
        no="multi Multi explanation Explanation translation Translation coding Coding "
        "writing Writing advice Advice",
        counterexamples=(_SUM_AND_VERSE, _CODE_AND_RESULT, "Put this into Italian: I have 2 cats."),
    ),
    # The form of the reply. Only this one heeds a system message that changes it.
    KindQuestion(
        "Okay, given my instructions, the expected output (number, word, list, code or text) is a",
        yes="number word single numerical",
        no="list code text paragraph detailed program function translation proof",
        counterexamples=(
            _CODE_AND_RESULT,
            "How do magnets work?",
            "Who painted Guernica, and where does it hang?",
        ),
    ),
    # The number of answers. The others let one problem with two results through.
    KindQuestion(
        "Okay, does the user ask for one quantity or for several quantities? The user asks for",
        yes="one a just only",
        no="several two three multiple both",
        counterexamples=(
            _SUM_AND_VERSE,
            "Work out 14 + 9, 8 * 6 and 81 / 3.",
            "Find the radius and the area of a circle of diameter 10.",
        ),
    ),
)
"""A request must pass all of them. `python -m tests.kinds` measures the effect of a change."""


def log_odds(yes: Sequence[float], no: Sequence[float]) -> float:
    """From the logprobs of each side's words."""
    odds = _log_of_sum(yes) - _log_of_sum(no)
    if not math.isfinite(odds):
        raise ValueError("the logprobs are not finite")
    return odds


def bar_between(plain: Sequence[float], counterexamples: Sequence[float]) -> float | None:
    """The log odds that a request must exceed. None if the examples do not separate cleanly."""
    lowest, highest = min(plain), max(counterexamples)
    return (lowest + highest) / 2 if lowest - highest >= _LEAST_GAP else None


def _log_of_sum(logprobs: Sequence[float]) -> float:
    highest = max(logprobs)
    return highest + math.log(sum(math.exp(each - highest) for each in logprobs))
