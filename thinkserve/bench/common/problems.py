"""Problems, from a JSON Lines file or a Hugging Face data set."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deployments.adaptive.answers import BOX, first_box
from thinkserve.bench.common.hub import data_files, is_data_set, read_parquet
from thinkserve.bench.common.jsonl import read_jsonl
from thinkserve.errors import UserError

_TEXT_KEYS = ("question", "problem", "prompt")
_GOLD_KEYS = ("answer", "gold", "final_answer", "solution")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


@dataclass(frozen=True, slots=True)
class Problem:
    id: str
    text: str
    gold: str | None
    """The right answer, with no box or working around it. None for a prompt that has none."""


def load_problems(source: str, split: str = "test", subset: str | None = None) -> list[Problem]:
    """Every problem in `source`. All of them have a gold answer, or none of them has."""
    files = data_files(source, split, subset) if is_data_set(source) else [Path(source)]
    problems: list[Problem] = []
    for place, record in (each for path in files for each in _records(path)):
        problem = _problem(str(len(problems)), place, record)
        if problems and (problem.gold is None) != (problems[0].gold is None):
            has, first = ("no", "one") if problem.gold is None else ("an", "none")
            raise UserError(f"{place}: has {has} answer, but the first problem has {first}")
        problems.append(problem)
    if not problems:
        raise UserError(f"{source} holds no problems")
    return problems


def _records(path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    read, unit = (read_parquet, "row") if path.suffix == ".parquet" else (read_jsonl, "line")
    for number, record in read(path):
        yield f"{path}, {unit} {number}", {key.strip().lower(): record[key] for key in record}


def _problem(id_: str, place: str, record: Mapping[str, Any]) -> Problem:
    text, gold = _first_of(_TEXT_KEYS, record), _first_of(_GOLD_KEYS, record)
    if not isinstance(text, str):
        raise UserError(f"{place}: needs text under one of {', '.join(_TEXT_KEYS)}")
    if isinstance(gold, list | dict):
        raise UserError(f"{place}: the answer must be text or a number")
    return Problem(id_, text.strip(), None if gold is None else _bare(str(gold)))


def _first_of(keys: tuple[str, ...], record: Mapping[str, Any]) -> Any:
    values = (record.get(key) for key in keys)
    return next((value for value in values if value is not None and str(value).strip()), None)


def _bare(gold: str) -> str:
    """The value that ends a worked solution: GSM8K puts it after `####`, and MATH in a box."""
    _, box, rest = gold.rpartition(BOX)
    value = first_box(box + rest) or gold.rpartition("####")[2].strip()
    return value.replace(",", "") if _THOUSANDS.fullmatch(value) else value
