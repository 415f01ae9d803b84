"""Reading and comparing the short answers that probes give.

This runs on the event loop, so it only compares short strings and does no symbolic algebra. If it
fails to see that two spellings mean the same, the only cost is a later exit.
"""

import re
from fractions import Fraction
from pprint import pformat

from deployments.adaptive.reading.literals import read_literal, without_markup

BOX = "\\boxed"

_BRACE = re.compile(r"\\.|[{}]")
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:[./]\d+)?")
_CLAUSE_END = re.compile(r"[,.;:!?]")

_NOT_READY = re.compile(
    r"\b(?:not|cannot|yet|unsure|almost|maybe|still|need|let)\b|n['\u2019]t\b", re.IGNORECASE
)

_LAYOUT = re.compile(r"\\(?:left|right|displaystyle)\b|\\[,;! ]|[\s$]")
_FONT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}")
_FRACTION = re.compile(r"\\frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_RATIONAL = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+|\d+)?(?:\.\d+)?|-?\d+/0*[1-9]\d*")

_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|\\;|\bsqrt\b")
_WORD = re.compile(r"[^\W\d_]{3,}")
_CODE = re.compile(
    r"""[`#;"\n] | \(\) | == | -> | =>
    | [A-Za-z]{2}\\?_[A-Za-z]{2} | [a-z]{2}[A-Z][a-z]   # snake_case, camelCase
    | [A-Za-z]{3}[(\[] | [A-Za-z]\.[A-Za-z]{2}          # call(, index[, dotted.name
    | \bO\s*\(                                          # big-O notation
    | \b(?:def|return|import|class|function|lambda|SELECT)\b""",
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(
    r"\b(?:answers?|solution|code|result|output|response|done|unknown|none|n/a|see|above|below)\b",
    re.IGNORECASE,
)
_MAX_WORDS = 2
_CHOICE = re.compile(r"\(?([A-Z])\)(?:\s(?!.*\b[A-Z]\)).*)?")
"""One label, perhaps with its option's text."""


def read_answer(prompt: str, reply: str) -> str:
    """The answer in `reply`, which the model wrote after `prompt`. Empty if it has none (yet)."""
    opening = _open_box(prompt)
    if opening or BOX in reply:
        boxed = first_box(opening + reply)
        return boxed if is_value(boxed) else ""
    # A reply in free text: "Yes, it is 42." gives "42", and "Yes, I can." gives "Yes".
    line = reply.strip().partition("\n")[0]
    if _NOT_READY.search(line):
        return ""
    numbers = _NUMBER.findall(line)
    return numbers[-1] if numbers else _CLAUSE_END.split(line)[0].strip()


def asks_for_box(prompt: str) -> bool:
    return bool(_open_box(prompt))


def first_box(text: str) -> str:
    """What the first `\\boxed{...}` holds. Empty if there is none or it is not closed."""
    inside = text.partition(BOX)[2].lstrip()
    if not inside.startswith("{"):
        return ""
    depth = 0
    for brace in _BRACE.finditer(inside):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return inside[1 : brace.start()].strip()
    return ""


def is_value(answer: str) -> bool:
    """Whether `answer` is a number, a formula, a choice, a name or a program's value.

    Asked to box its answer to "write a parser" or "plan my trip", a model still boxes something,
    sometimes with confidence: code, a phrase, or the word "answer". None of those may stop it.
    """
    if (literal := read_literal(answer)) is not None:
        return not (isinstance(literal, str) and (_PLACEHOLDER.search(literal) or "(" in literal))
    if _CHOICE.fullmatch(without_markup(answer)):
        return True
    bare = _COMMAND.sub(" ", answer)
    return (
        any(character.isalnum() for character in answer.replace("\\text", ""))
        and len(_WORD.findall(bare)) <= _MAX_WORDS
        and not _CODE.search(bare)
        and not _PLACEHOLDER.search(bare)
    )


def same_answer(first: str, second: str) -> bool:
    """Whether two answers differ at most in spelling, as `0.5`, `1/2` and `\\dfrac12` do."""
    if first == second:
        return True
    literals = read_literal(first), read_literal(second)
    if None not in literals:
        return pformat(literals[0]) == pformat(literals[1])  # Unlike `==`, it tells 1 from True.
    if isinstance(literals[0], str) or isinstance(literals[1], str):  # A box may lose the quotes.
        return literals[0] == without_markup(second) or literals[1] == without_markup(first)
    return _canonical(first) == _canonical(second)


def _open_box(prompt: str) -> str:
    """The unclosed `\\boxed` that `prompt` ends in, and what follows it. Empty if there is none."""
    _, box, rest = prompt.rpartition(BOX)
    return box + rest if box and "}" not in rest else ""


def _canonical(answer: str) -> str | Fraction:
    if choice := _CHOICE.fullmatch(without_markup(answer)):
        return choice[1]
    text = _FONT.sub(r"\1", _LAYOUT.sub("", answer)).rstrip(".")
    text = text.replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac").replace("{,}", ",")
    number = _FRACTION.sub(r"\1\2/\3\4", text) if _FRACTION.fullmatch(text.lstrip("-")) else text
    if number.strip("-") and _RATIONAL.fullmatch(number):
        return Fraction(number.replace(",", ""))
    return text.casefold() if _WORD.fullmatch(text) or text in ("No", "NO") else text
