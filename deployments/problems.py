"""Collect everything that is wrong with a start, so that one refusal can list it all."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pydantic import ValidationError
from pydantic_core import ErrorDetails


class SettingsError(ValueError):
    """The application cannot start as asked. Each of its `problems` names a setting."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join([f"{len(self.problems)} problems:", *self.problems])


class Problems:
    """A check that finds a bad setting leaves it out, so that the later checks can still run."""

    def __init__(self) -> None:
        self.found: list[str] = []
        self.engine_is_valid = True

    def add(self, *problems: str) -> None:
        self.found = list(dict.fromkeys([*self.found, *problems]))

    def add_for_engine(self, *problems: str) -> None:
        """Add problems with the model or its options. Checks that build on those are skipped."""
        self.add(*problems)
        self.engine_is_valid &= not problems

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Add what the block raises about a setting, and go on after it."""
        try:
            yield
        except (ValueError, KeyError) as error:
            self.add(*explain(error))

    def refuse(self) -> None:
        if self.found:
            raise SettingsError(*self.found)


def explain(error: Exception) -> list[str]:
    """Each problem that `error` reports, on one line."""
    texts = [error.args[0] if isinstance(error, KeyError) else error]  # Its own text has quotes.
    if isinstance(error, ValidationError):
        texts = [
            "".join(f"{error.title}.{name}: " for name in each["loc"][:1]) + reason_in(each)
            for each in error.errors()
        ]
    return [" ".join(str(text).split()) or repr(error) for text in texts]


def reason_in(details: ErrorDetails) -> str:
    """A validator's own message, without pydantic's prefix."""
    return str(details.get("ctx", {}).get("error", details["msg"]))


def not_a_setting(name: str, known: Iterable[str]) -> str:
    """The refusal of `name`, with the closest of the `known` dotted names."""
    names = list(known)
    spellings = {each.rpartition(".")[2]: each for each in names} | {each: each for each in names}
    close = difflib.get_close_matches(name.removeprefix("engine.").lower(), spellings, 1, 0.75)
    return f"{name} is not a setting." + (f" Did you mean {spellings[close[0]]}?" if close else "")
