"""Grading answers with math-verify. Call from the main thread: its timeouts use signals."""

from functools import cache
from typing import Any

from deployments.adaptive.answers import BOX, first_box

# Longer text is the tail of a run that was cut off, not an answer, and is slow to parse.
_MAX_ANSWER_CHARACTERS = 200


@cache
def is_correct(answer: str, gold: str) -> bool:
    """Whether `answer` equals `gold`. Both are bare LaTeX or numbers, with no box around them."""
    answer, gold = answer.strip(), gold.strip()
    if not answer:
        return False
    if answer == gold:
        return True
    if len(answer) > _MAX_ANSWER_CHARACTERS:
        return False
    from math_verify import verify  # Brings in SymPy, which `--help` should not wait for.

    return verify(_parse(f"${gold}$"), _parse(f"${answer}$"))


def final_answer(content: str) -> str:
    """The answer that a reply states: its last box, else the value that math-verify finds in it.

    `content` is the text after the thinking. The result is empty if it states no answer.
    """
    _, box, rest = content.rpartition(BOX)
    if boxed := first_box(box + rest):
        return boxed
    return next((found for found in _parse(content) if isinstance(found, str)), "")


@cache
def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text)
