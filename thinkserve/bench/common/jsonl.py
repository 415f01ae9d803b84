"""Reading JSON Lines as people save them: gzipped or not, with a BOM, CRLF or blank lines."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deployments.adaptive.reading.structured import is_exact
from thinkserve.errors import UserError


class _RoundedFloat(float):
    """A number that no float holds. Read as text, as an answer is, it has all of its digits."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def read_jsonl(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object in the file, with its line number. A broken line raises `UserError`."""
    # Not `splitlines`, which also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", read_text(path)), start=1):
        line = line.strip().removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")  # Joined files keep BOMs.
        if not line:
            continue
        try:
            record = _parse(line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {number}: not valid JSON ({error.msg}, column {error.colno}). "
                "Each line must hold one object."
            ) from None
        except RecursionError:
            raise UserError(f"{path}, line {number}: the JSON is nested too deeply") from None
        if not isinstance(record, dict):
            raise UserError(f"{path}, line {number}: each line must hold one JSON object")
        yield number, record


def read_json(path: Path) -> Any:
    """The one JSON value that fills the file. None if it is not that."""
    try:
        return _parse(read_text(path).removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}"))
    except (json.JSONDecodeError, RecursionError):
        return None


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8")
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {number}: not UTF-8 text") from None


def _parse(text: str) -> Any:
    return json.loads(text, parse_int=_integer, parse_float=_decimal)


def _integer(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:  # Python refuses more than 4,300 digits, and a model has written 5,500.
        return text


def _decimal(text: str) -> float:
    value = float(text)
    return value if repr(value) == text or is_exact(text) else _RoundedFloat(text)
