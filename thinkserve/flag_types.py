"""Types for argparse that refuse a bad value before any work starts."""

import json
import math
from argparse import ArgumentTypeError
from typing import Any


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def counts(text: str) -> list[int]:
    return sorted({count(word) for word in text.split(",")})


def non_negative(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise ArgumentTypeError(f"must be a number, not {text!r}") from None
    if not 0 <= number < math.inf:
        raise ArgumentTypeError(f"must be finite and not negative, not {text}")
    return number


def positive(text: str) -> float:
    if (number := non_negative(text)) == 0:
        raise ArgumentTypeError("must be above 0")
    return number


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ArgumentTypeError(f"must be a JSON object, not {text!r}")
    return value
