"""The answer that a finished reply gives, in the form in which a probe's answer is compared."""

import re

from cluster.messages import AnswerKind
from deployments.adaptive.reading.short import BOX, first_box, is_value, same_answer
from deployments.adaptive.reading.structured import read_calls, read_json

NO_CALL = "[]"
"""The answer of a reply that could have called a tool, and did not."""

_STATED = re.compile(r"\banswer(?:\*\*)?(?: is:?|:)(?:\*\*)?\s*([^\n]{1,80})\s*$", re.IGNORECASE)
_LABEL = re.compile(r"^[A-Za-z]\s*=|(?<=\d)\s*(?:\^\{?\\circ\}?|\\?%|\\text\{\s+[A-Za-z ]+\})$")
_LONGEST_BARE_ANSWER, _LONGEST_BOXED_ANSWER = 80, 1000


def answer_of(kind: AnswerKind, content: str) -> str:
    """`content` is the text after the thinking. Empty if it gives no answer of this kind."""
    if kind == "tool_call":
        return read_calls(content) or (NO_CALL if content.strip() else "")
    if kind == "json":
        return read_json(content)
    if kind == "open":
        return ""
    _, box, rest = content.rpartition(BOX)
    if boxed := first_box(box + rest):
        return boxed if len(boxed) <= _LONGEST_BOXED_ANSWER else ""
    stated = _STATED.search(content[-2 * _LONGEST_BARE_ANSWER :])
    bare = (stated[1] if stated else content).strip().rstrip(".").strip("*`$ ")
    is_sentence = not stated and " " in bare and bare[0].isalpha()
    return bare if len(bare) <= _LONGEST_BARE_ANSWER and is_value(bare) and not is_sentence else ""


def is_unchanged(kind: AnswerKind, early: str, final: str) -> bool:
    """Short answers are compared by value. Calls and JSON have one spelling already."""
    if kind != "short":
        return early == final
    if same_answer(early, final):
        return True
    # One of the two may name its variable or its unit. If both do, those must agree too.
    return same_answer(_LABEL.sub("", early), final) or same_answer(early, _LABEL.sub("", final))
