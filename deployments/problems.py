"""Collect everything that is wrong with a start, so that one refusal can list it all."""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import ValidationError

T = TypeVar("T")
Options = dict[str, Any]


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

    def __init__(self, *found: str) -> None:
        self.found = list(found)
        self.has_model = True
        self._left_out: set[str] = set()

    def add(self, *problems: str) -> None:
        self.found = list(dict.fromkeys([*self.found, *problems]))

    def add_conflicts(self, *problems: str) -> None:
        """Skip those that name a setting that was left out: they concern its default value."""
        self.add(*(problem for problem in problems if not named_in(problem, self._left_out)))

    def leave_out(self, setting: str, problem: str) -> None:
        self.add(problem)
        self._left_out.add(setting)

    def lose_model(self, problem: str) -> None:
        """The checks that read the model would only repeat `problem`."""
        self.add(problem)
        self.has_model = False

    def until_accepted(self, read: Callable[[Options], T], options: Options) -> T | None:
        """vLLM stops at its first refusal. Remove the options that one names, and ask it again."""
        known = list(self.found)
        while True:
            try:
                return read(options)
            except Exception as error:  # vLLM refuses an option with errors of every type.
                refusals = explain(error, options)
            named = named_in(" ".join(refusals), options.keys() - {"model"})
            # Much follows from the parallel sizes, so they are the last to go.
            named = [name for name in named if not name.endswith("_parallel_size")] or named
            # Our own checks have already said what is wrong with these, and what to change.
            if not named or named_in(" ".join(known), named) != named:
                self.add_conflicts(*refusals)
            if not named:
                return None
            self._left_out.update(named)
            for name in named:
                del options[name]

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


def explain(error: Exception, options: Container[str] = ()) -> list[str]:
    """Each problem that `error` reports, on one line."""
    if isinstance(error, SettingsError):
        return list(error.problems)
    if not isinstance(error, ValidationError):
        text = error.args[0] if isinstance(error, KeyError) else error  # Its own text has quotes.
        return [" ".join(str(text).split()) or repr(error)]
    lines = []
    for each in error.errors():
        message = re.sub(r"^(Value error|Assertion failed), ", "", " ".join(each["msg"].split()))
        if each["loc"]:  # A field of one of vLLM's configs may have another name than its option.
            name = str(each["loc"][0])
            message = f"{'engine' if name in options else error.title}.{name}: {message}"
        lines.append(message)
    return lines


def named_in(text: str, settings: Iterable[str]) -> list[str]:
    """Those of `settings` that `text` mentions, as a key, as a flag or in words."""
    words = re.sub(r"[_-]", " ", text)
    return [
        setting
        for setting in settings
        if re.search(rf"\b{re.escape(setting.replace('_', ' '))}\b", words, re.IGNORECASE)
    ]
