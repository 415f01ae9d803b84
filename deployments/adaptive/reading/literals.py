"""Reading a program's value, such as `['a', 1]`, out of the LaTeX that a model wraps it in."""

import ast
import re
import warnings
from pprint import saferepr

_MAX_CHARACTERS = 400
_FONT = re.compile(r"\\(?:text|textbf|texttt|mathrm|mathbf|mathtt|mbox)\{([^{}]*)\}")
_ESCAPE = re.compile(r"\\(?:left|right)\b|\\(?=[{}_%&#$ ])")
_OPENINGS = ("[", "(", "{", "'", '"', "b'", 'b"')


def without_markup(answer: str) -> str:
    return _ESCAPE.sub("", _FONT.sub(r"\1", answer)).strip()


def read_literal(answer: str) -> object:
    """The string, list, tuple or dict that `answer` spells. None if it is none of them."""
    text = without_markup(answer)
    if len(text) > _MAX_CHARACTERS or not text.startswith(_OPENINGS):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of escapes such as `\d`.
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, str | bytes | list | tuple | dict) else None


def same_value(first: object, second: object) -> bool:
    """Whether two literals are equal. Unlike `==`, it tells 1 from True."""
    return saferepr(first) == saferepr(second)
