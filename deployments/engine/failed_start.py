"""Find out why an engine core did not start, and whether another try could help."""

import json
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from deployments.patches.kv_store import KvStore
from deployments.replica import LASTING_ERRORS, WrongSetting

_LAST_LINE_OF_TRACEBACK = re.compile(r"\b(\w*(?:Error|Exception)): (.*)")
_LASTING = {error.__name__ for error in LASTING_ERRORS} | {"ValidationError"}
_GPU_STILL_IN_USE = "Free memory on device"
"""How vLLM's ValueError begins while an earlier process has yet to free the GPU."""
_STORE_TIMEOUT_S = 60
_REMEMBER_S = 90
"""Long enough for Serve's next tries, and short enough for a file to be mended meanwhile."""


@contextmanager
def naming_the_cause(stderr: Path, what: str = "The engine core") -> Iterator[None]:
    """vLLM says only to see the log: `stderr`, to which this process and its core write errors."""
    try:
        yield
    except RuntimeError as error:
        # Ray may be set to write no log files.
        logged = stderr.read_text(errors="replace") if stderr.is_file() else ""
        _, found, traceback = logged.rpartition("Traceback (most recent call last)")
        if not (found and (cause := _LAST_LINE_OF_TRACEBACK.search(traceback))):
            raise
        is_lasting = cause[1] in _LASTING and not cause[2].startswith(_GPU_STILL_IN_USE)
        kind = WrongSetting if is_lasting else RuntimeError
        raise kind(f"{what} did not start. {cause[0]}") from error


@asynccontextmanager
async def not_repeating_a_wrong_setting(settings_id: str) -> AsyncIterator[None]:
    """Serve tries a constructor again whatever the cause, and each try may load all the weights."""
    store = KvStore("wrong-setting/", _STORE_TIMEOUT_S)
    if stored := await store.get(settings_id):
        failed_at, message = json.loads(stored)
        if time.time() < failed_at + _REMEMBER_S:
            raise WrongSetting(message)
    try:
        yield
    except WrongSetting as error:
        await store.put(settings_id, json.dumps([time.time(), str(error)]).encode())
        raise
