"""Start a server from its command line, wait for it, and stop it as Ctrl-C would."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from thinkserve.errors import UserError

_POLL_PERIOD_S = 0.1
_STOP_TIMEOUT_S = 60


@contextmanager
def started(
    command: Sequence[str], url: str, environment: Mapping[str, str], log: Path, timeout_s: float
) -> Iterator[None]:
    """The block runs once `url` is healthy, and nothing of the server outlives it."""
    with httpx.Client(base_url=url, timeout=5) as http, log.open("a") as output:
        if _health(http) is not None:
            raise UserError(f"Something already answers at {url}. Stop it, or use another port.")
        try:
            process = subprocess.Popen(
                command,
                env=os.environ | dict(environment),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                # A job in the background inherits an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        except OSError as error:
            raise UserError(f"Cannot run {command[0]}: {error.strerror}.") from None
        try:
            deadline = time.monotonic() + timeout_s
            while _health(http) != httpx.codes.OK:
                if process.poll() is not None:
                    raise UserError(f"The server exited with {process.returncode}. See {log}.")
                if time.monotonic() > deadline:
                    raise UserError(f"{url} is not healthy after {timeout_s} s. See {log}.")
                time.sleep(_POLL_PERIOD_S)
            yield
        finally:
            _stop(process)


def _health(http: httpx.Client) -> int | None:
    with suppress(httpx.TransportError):
        return http.get("/health").status_code
    return None


def _stop(process: subprocess.Popen) -> None:
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(_STOP_TIMEOUT_S)
    # Ray's workers leave the process group, but stay in the session that we made.
    for pid in psutil.pids():
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == process.pid:
                os.kill(pid, signal.SIGKILL)
    process.wait()
