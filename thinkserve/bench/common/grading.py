"""Grading answers. Call from the main thread, as math-verify's timeouts use signals."""

import json
from functools import cache
from typing import Any, Literal

from cluster.messages import AnswerKind
from deployments.adaptive.reading.final import NO_CALL, answer_of
from deployments.adaptive.reading.literals import read_literal
from deployments.adaptive.reading.short import BOX, first_box, same_answer
from deployments.adaptive.reading.structured import read_json, spell_calls
from thinkserve.bench.common.call_grading import is_accepted
from thinkserve.client.openai_api import Reply

Grader = Literal["math", "value", "call"]
"""By math-verify; as a choice or a program's value; or against a list of accepted tool calls."""

# Longer text is the tail of a run that was cut off, not an answer, and is slow to parse.
_MAX_ANSWER_CHARACTERS = 200


@cache
def is_correct(answer: str, gold: str, grader: Grader = "math") -> bool:
    """Whether `answer` equals `gold`. Neither has a box around it."""
    answer, gold = answer.strip(), gold.strip()
    if not answer:
        return False
    if grader == "call":
        return is_accepted(answer, gold)
    if grader == "value":
        has_needless_quotes = isinstance(read_literal(answer), str) and read_literal(gold) is None
        return same_answer(answer, gold) and not has_needless_quotes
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


def answer_in(reply: Reply, kind: AnswerKind, grader: Grader | None) -> str:
    """The answer that `reply` gives, or empty. `grader` is None if there is no gold answer."""
    if kind == "tool_call":
        if reply.finish_reason == "length":
            return ""
        calls = ((c["name"], json.loads(read_json(c["arguments"]) or "{}")) for c in reply.calls)
        return spell_calls(calls) or (NO_CALL if reply.content.strip() else "")
    if kind != "json" and grader == "math":
        return final_answer(reply.content)
    return answer_of("short" if kind == "open" and grader else kind, reply.content)


@cache
def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text)
