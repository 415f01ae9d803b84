"""The answer that a finished reply gives, in the form in which a probe's answer is compared."""

import re
from itertools import combinations

from cluster.messages import AnswerKind, ToolDefaults
from deployments.adaptive.reading.formulas import read_number, without_layout
from deployments.adaptive.reading.short import BOX, LONGEST_READ, all_boxes, is_value, same_answer
from deployments.adaptive.reading.structured import read_calls, read_json

NO_CALL = "[]"
"""The answer of a reply that could have called a tool, and did not."""

_STATED = re.compile(r"\banswer(?:\*\*)?(?: is:?|:)(?:\*\*)?\s*([^\n]{1,80})\s*$", re.IGNORECASE)
_FULL_STOP = re.compile(r"(?<!\.)\.$")
_LONGEST_BARE_ANSWER = 80
_MOST_SPELLINGS = 8
"""A reply with more boxes that are spelled differently has several answers, whatever they hold."""
_LIST_COMMA = re.compile(r",(?!\\!|\d{3})")

_VARIABLE = re.compile(r"^[A-Za-z]\s*=(?=[^=]*$)")
# Only known units, because other words change the value: "million", "percent", "or more".
_UNITS = """
    [mck]?m [mk]?g m?[lL] s h min ft mph inch(?:es)? foot feet
    (?:centi|milli|kilo)?(?:met(?:er|re)|gram|lit(?:er|re))s?
    (?:unit|degree|yard|mile|pound|ounce|gallon|dollar|cent|euro)s?
    (?:second|minute|hour|day|week|month|year)s?
"""
_UNIT = re.compile(
    r"^\\\$|(?:\^\{?\\circ\}?|\N{DEGREE SIGN}"
    rf"|\\text\{{\s+(?:square |cubic )?(?:{'|'.join(_UNITS.split())})\}})$"
)


def answer_of(kind: AnswerKind, content: str, defaults: ToolDefaults | None = None) -> str:
    """The answer in `content`, the text after the thinking. Empty if it has none of this kind."""
    if kind == "tool_call":
        return read_calls(content, defaults) or (NO_CALL if content.strip() else "")
    if kind == "json":
        return read_json(content)
    if kind == "open":
        return ""
    if boxed := boxed_answer(content):
        return boxed
    stated = _STATED.search(content[-2 * _LONGEST_BARE_ANSWER :])
    bare = _FULL_STOP.sub("", (stated[1] if stated else content).strip()).strip("*`$ ")
    is_sentence = not stated and " " in bare and bare[0].isalpha()
    return bare if len(bare) <= _LONGEST_BARE_ANSWER and is_value(bare) and not is_sentence else ""


def boxed_answer(content: str) -> str:
    """What the boxes in `content` hold, if they all give one answer. Empty if it has no box.

    Several answers stay in their boxes, as in `\\boxed{3}, \\boxed{4}`, with the last box last.
    """
    boxes = list(dict.fromkeys(reversed(all_boxes(content))))[::-1]
    if len(boxes) <= _MOST_SPELLINGS and all(_same(*pair) for pair in combinations(boxes, 2)):
        return boxes[-1] if boxes else ""
    # The space keeps a final backslash from escaping the brace.
    return ", ".join(f"{BOX}{{{box} }}" if box[-1] == "\\" else f"{BOX}{{{box}}}" for box in boxes)


def is_unchanged(kind: AnswerKind, early: str, final: str) -> bool:
    """Whether two answers are the same.

    Short answers are compared by value. Calls and JSON have one spelling already.
    """
    if kind != "short" or early == final:
        return early == final
    if max(early.count(BOX), final.count(BOX)) < 2:
        return _same(early, final)
    if max(len(early), len(final)) > _MOST_SPELLINGS * LONGEST_READ:
        return False
    # There are several answers, and the other side must give them all, in boxes or as a list.
    ours, theirs = (all_boxes(each) or _LIST_COMMA.split(each) for each in (early, final))
    return len(ours) == len(theirs) and all(map(_same, ours, theirs))


def _same(first: str, second: str) -> bool:
    """One of the two may name its variable or its unit. If both do, those must agree too."""
    return (
        same_answer(first, second)
        or same_answer(_without_labels(first), second)
        or same_answer(first, _without_labels(second))
    )


def _without_labels(answer: str) -> str:
    if len(answer) > LONGEST_READ:
        return answer
    value = _VARIABLE.sub("", answer.strip()).strip()
    number = _UNIT.sub("", value)
    return value if read_number(without_layout(number)) is None else number
