"""Writing a number or a formula without its layout, and reading a number's exact value."""

import re
from fractions import Fraction

_SEPARATOR = r"\{,\}|,\\! ?|\\,"
"""LaTeX's ways to write a thousands separator, which no list uses."""
_GROUPED = re.compile(rf"(?<![\d.])[1-9]\d{{0,2}}(?:(?:{_SEPARATOR})\d{{3}})+(?!\d)")
_GROUPED_BY_COMMAS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_BRACKET = re.compile(r"[(\[]|\\\{|\\langle|^\{")

# A matrix's `\\` is matched first, so that its second half is not taken for a command.
_LAYOUT = re.compile(r"(\\[\\$])|\\(?:left|right|displaystyle|q?quad)(?![A-Za-z])|\\[,:;! ]|[$~]")
_FONT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}")
_FULL_STOP = re.compile(r"(?<!\.) ?\.$")
_SPACE = re.compile(
    r"""(\\\\|\\[A-Za-z]+)[ ]?                                          # ends a command
    | ( (?<=[\d.])[ ](?=[\d.]) | (?<=[^\W\d_])[ ](?=[^\W\d_]) )         # parts numbers, or words
    | [ ]""",
    re.VERBOSE,
)
_ROW = re.compile(r"[(\[]?-?[\d.]+(?: -?[\d.]+)+[)\]]?")
"""Numbers with only spaces between them, where `1 -2` is not a subtraction."""

_WHOLE = r"(?:0|[1-9][0-9]*|[1-9][0-9]{0,2}(?:\{,\}[0-9]{3})+)"
# AIME pads its answers to three digits. Other leading zeros may matter, as in bits or a postcode.
_PADDED = r"0(?![01]{2})[0-9]{2}"
_DECIMAL = re.compile(rf"-?(?:{_WHOLE}|{_PADDED}|{_WHOLE}?\.[0-9]+)")
_FRAC = re.compile(r"\\frac(?:\{(-?[0-9]+)\}|([0-9]) ?)(?:\{([0-9]+)\}|([0-9]))$")
_FRACTION = re.compile(rf"(-?)(?:({_WHOLE}) )?({_WHOLE})/([1-9][0-9]*)")


def without_layout(answer: str) -> str:
    """`answer` without fonts, and with only the spaces that part two numbers or two words.

    Thousands separators become `{,}`, so that they differ from the commas of a list.
    """
    text = _GROUPED.sub(_with_marked_separators, answer)
    # `(3,100)` is a pair. In `(3,100, 5)`, the space shows that its commas are of two kinds.
    if ", " in text or not _BRACKET.search(text):
        text = _GROUPED_BY_COMMAS.sub(_with_marked_separators, text)
    text = _FONT.sub(r"\1", _LAYOUT.sub(r"\1 ", text))
    text = _FULL_STOP.sub("", " ".join(text.split()))
    text = text.replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac")
    return text if _ROW.fullmatch(text) else _SPACE.sub(r"\1\2", text)


def read_number(text: str) -> Fraction | None:
    """The value of a decimal, a fraction or a mixed number, as `without_layout` writes them.

    The caller keeps `text` short, as Python refuses to read very long integers.
    """
    if _DECIMAL.fullmatch(text):
        return Fraction(text.replace("{,}", ""))
    slashed = _FRAC.sub(r" \1\2/\3\4", text).replace("- ", "-").lstrip()
    if not (fraction := _FRACTION.fullmatch(slashed)):
        return None
    sign, whole, above, below = (part.replace("{,}", "") for part in fraction.groups(""))
    if whole and int(above) >= int(below):  # A product, or two numbers.
        return None
    value = int(whole or 0) + Fraction(int(above), int(below))
    return -value if sign else value


def _with_marked_separators(number: re.Match[str]) -> str:
    return "{,}".join(re.findall(r"\d+", number[0]))
