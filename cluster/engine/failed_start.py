"""Find out why an engine core did not start. vLLM tells its caller only to see the log."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cluster.replica import LASTING_ERRORS, WrongSetting

_LAST_LINE_OF_TRACEBACK = re.compile(r"\b(\w*(?:Error|Exception)): (.*)")
_LASTING = {error.__name__ for error in LASTING_ERRORS} | {"ValidationError"}


@contextmanager
def naming_the_cause(stderr: Path) -> Iterator[None]:
    """`stderr` is the file to which this process, and so its engine core, writes errors."""
    try:
        yield
    except RuntimeError as error:
        # Ray may be set to write no log files.
        logged = stderr.read_text(errors="replace") if stderr.is_file() else ""
        _, found, traceback = logged.rpartition("Traceback (most recent call last)")
        if not (found and (cause := _LAST_LINE_OF_TRACEBACK.search(traceback))):
            raise
        kind = WrongSetting if cause[1] in _LASTING else RuntimeError
        raise kind(f"The engine core did not start. {cause[0]}") from error
