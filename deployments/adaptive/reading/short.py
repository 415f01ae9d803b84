"""Reading and comparing the short answers that probes give.

This runs on the event loop, so it only compares short strings and does no symbolic algebra. If it
fails to see that two spellings mean the same, the only cost is a later exit. So in doubt, two
answers differ.
"""

import re
from fractions import Fraction

from deployments.adaptive.reading.formulas import read_number, without_layout
from deployments.adaptive.reading.literals import read_literal, same_value, without_markup
from deployments.adaptive.reading.words import count_words, has_placeholder

BOX = "\\boxed"
LONGEST_READ = 500
"""Answers with more characters are compared as they are written."""

_BRACE = re.compile(r"\\.|[{}]")
_NUMBER = re.compile(
    r"""[-\u2212]? (?: \\[a-z]+\{ | (?<![\w.])\. )? \d+
    (?: (?: [.,/:^e ] | ,[ ] | \^\{ | \}\{ | \\[a-z]+\{ ) -?\d+ )* \}?""",
    re.VERBOSE,
)
"""A number in free text, with all of its parts: `1 1/2`, `2^{10}`, `3:45` or `1e-5`."""
_CLAUSE_END = re.compile(r"[,.;:!?]")

_NOT_READY = re.compile(
    r"\b(?:not|cannot|yet|unsure|almost|maybe|still|need|let)\b|n['\u2019]t\b", re.IGNORECASE
)

_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+|\\;|\bsqrt\b")
_CODE = re.compile(
    r"""[`#;"\n] | \(\) | == | -> | =>
    | [A-Za-z]{2}\\?_[A-Za-z]{2} | [a-z]{2}[A-Z][a-z]   # snake_case, camelCase
    | [A-Za-z]{3}[(\[] | [A-Za-z]\.[A-Za-z]{2}          # call(, index[, dotted.name
    | \bO\s*\(                                          # big-O notation
    | \b(?:def|return|import|class|function|lambda|SELECT)\b""",
    re.VERBOSE,
)
_MAX_WORDS = 2
_CHOICE = re.compile(r"\(?([A-Z])\)(?:\s(?!.*\b[A-Z]\))(.*))?")
"""One label, perhaps with its option's text."""
_MORE_THAN_A_CHOICE = re.compile(r"\b[A-Z]\b|^\s*(?:[+*/^=<>&,]|- |(?:and|or|is)\b)")
"""After a label, this is another label, a formula or a remark, and not the option's text."""

_NUMBER_OR_KEY = re.compile(r"\d(?:[\w.]|\{,\})*|:")
_NOT_A_STRING = re.compile(r"-?[\d.]+|True|False|None")
_OPENING_QUOTE = re.compile(r"""["`]|(?<![\w)}'])'""")
_IN_ANY_CASE = ("yes", "no", "true", "false")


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


def all_boxes(text: str) -> list[str]:
    """What each closed box holds, in order. Of a box in a box, only the inner one counts."""
    return [boxed for rest in text.split(BOX)[1:] if (boxed := first_box(BOX + rest))]


def is_value(answer: str) -> bool:
    """Whether `answer` is a number, a formula, a choice, a name or a program's value.

    Asked to box its answer to "write a parser" or "plan my trip", a model still boxes something,
    sometimes with confidence: code, a phrase, or the word "answer". None of those may stop it.
    """
    if (literal := read_literal(answer)) is not None:
        return not (isinstance(literal, str) and (has_placeholder(literal) or "(" in literal))
    if _CHOICE.fullmatch(without_markup(answer)):
        return True
    bare = _COMMAND.sub(" ", answer)
    return (
        any(character.isalnum() for character in answer.replace("\\text", ""))
        and count_words(bare) <= _MAX_WORDS
        and not _CODE.search(bare)
        and not has_placeholder(bare)
    )


def same_answer(first: str, second: str) -> bool:
    """Whether two answers differ at most in spelling, as `0.5`, `1/2` and `\\dfrac12` do."""
    first, second = first.strip("$ \n"), second.strip("$ \n")
    if first == second:
        return True
    if max(len(first), len(second)) > LONGEST_READ:
        return False
    literals = read_literal(first), read_literal(second)
    if None not in literals:
        # Python rounds long decimals, reads `[1,000]` as `[1, 0]`, and drops a repeated key.
        return same_value(*literals) and _numbers_and_keys(first) == _numbers_and_keys(second)
    plain = without_markup(first), without_markup(second)
    for literal, other in zip(literals, reversed(plain), strict=True):
        if isinstance(literal, str):  # A box may lose the quotes.
            return literal == other and not _NOT_A_STRING.fullmatch(other)
    if any(map(_OPENING_QUOTE.search, plain)):  # Every space in a string counts.
        return plain[0] == plain[1]
    (one, option), (other_one, other_option) = _label_and_option(first), _label_and_option(second)
    return one == other_one and (option == other_option or "" in (option, other_option))


def _open_box(prompt: str) -> str:
    """The unclosed `\\boxed` that `prompt` ends in, and what follows it. Empty if there is none."""
    _, box, rest = prompt.rpartition(BOX)
    return box + rest if box and "}" not in rest else ""


def _numbers_and_keys(literal: str) -> list[str]:
    return sorted(_NUMBER_OR_KEY.findall(without_layout(literal)))


def _label_and_option(answer: str) -> tuple[str | Fraction, str | Fraction]:
    """A choice's label and its option's text. Any other answer is all label."""
    choice = _CHOICE.fullmatch(without_markup(answer))
    if choice and not _MORE_THAN_A_CHOICE.search(option := choice[2] or ""):
        return choice[1], _canonical(option)
    return _canonical(answer), ""


def _canonical(answer: str) -> str | Fraction:
    text = without_layout(answer)
    if (number := read_number(text)) is not None:
        return number
    # A word may begin with a capital. Other capitals count, as in `ABC`, `CO` or `mAh`.
    is_word = len(text) > 2 and text.isalpha() and text[1:].islower()
    return text.lower() if is_word or text.lower() in _IN_ANY_CASE else text
