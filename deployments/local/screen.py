"""What a start on one machine prints. Until it is ready, all other output goes to a log file."""

import os
import sys
import tempfile
import threading
import time
from pathlib import Path

from rich.console import Console
from rich.status import Status

from deployments.local.start_log import WARNING, StartLog

VERBOSE_VARIABLE = "THINKSERVE_VERBOSE"

_POLL_S = 0.2
_PROGRESS_LINE_S = 60
"""Where the output is not a terminal, a long phase gets a line this often."""
_MAX_MESSAGES = 12
_LOGS_KEPT = 20


class Screen:
    def __init__(self) -> None:
        self.log = StartLog()
        self.log_path: Path | None = None
        self._real_outputs = {fd: os.dup(fd) for fd in (1, 2)}
        self._hidden_outputs: dict[int, int] = {}
        terminal = os.fdopen(self._real_outputs[2], "w", closefd=False)
        self._console = Console(file=terminal, markup=False, highlight=False, soft_wrap=True)
        self._status = Status("", console=self._console)
        self._status._live._redirect_stdout = self._status._live._redirect_stderr = False
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._must_stop = threading.Event()
        self._began = self._phase_began = self._printed_at = time.monotonic()
        self._phase, self._messages = "", 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def capture(self) -> None:
        """Send all output to a new log file, and show only the phases and warnings found in it."""
        if os.environ.get(VERBOSE_VARIABLE, "0") not in ("", "0"):
            return
        try:
            log, self.log_path = _new_log_file()
        except OSError as error:
            self.say(f"All output is shown here, as no log file can be written: {error}")
            return
        self.say(f"Logging to {self.log_path} until ready. {VERBOSE_VARIABLE}=1 shows it here.")
        self._hidden_outputs = dict.fromkeys(self._real_outputs, log)
        self._point_outputs_at(self._hidden_outputs)
        self._follower.start()

    def release(self) -> None:
        """Let all further output through."""
        if self._follower.is_alive():
            self._point_outputs_at(self._real_outputs)
            self._stop_following()

    def hide_output(self) -> None:
        """Send all further output to the log file, if there is one. Only `say` is still shown."""
        self._point_outputs_at(self._hidden_outputs)
        self._stop_following()

    def say(self, text: str) -> None:
        self._console.print(text)

    def _stop_following(self) -> None:
        if self._follower.is_alive():
            self._must_stop.set()
            self._follower.join()

    def _point_outputs_at(self, targets: dict[int, int]) -> None:
        """Move the descriptors, because Ray and vLLM also write from C and from child processes."""
        sys.stdout.flush()
        sys.stderr.flush()
        for fd, target in targets.items():
            os.dup2(target, fd)

    def _follow(self) -> None:
        assert self.log_path is not None
        with self.log_path.open(errors="replace") as log, self._status:
            unfinished, is_last_round = "", False
            while not is_last_round:
                is_last_round = self._must_stop.wait(_POLL_S)
                *lines, unfinished = (unfinished + log.read()).split("\n")
                for line in lines:
                    self._take(line)
                self._show_progress()
        self._end_phase()

    def _take(self, line: str) -> None:
        message = self.log.read(line)
        if self.log.phase != self._phase:
            self._end_phase()
            self._phase, self._phase_began = self.log.phase, time.monotonic()
            self._printed_at = self._phase_began
            if not self._console.is_terminal:
                self.say(f"{self._phase}...")
        if message and not message.startswith(WARNING):
            self.say(message)
        elif message:
            self._messages += 1
            if self._messages <= _MAX_MESSAGES:
                self.say(message)
            elif self._messages == _MAX_MESSAGES + 1:
                self.say("There are more warnings in the log.")

    def _show_progress(self) -> None:
        self._status.update(self._describe_phase(self.log.progress))
        if not self._console.is_terminal and time.monotonic() > self._printed_at + _PROGRESS_LINE_S:
            self._printed_at = time.monotonic()
            self.say(self._describe_phase(self.log.progress))

    def _end_phase(self) -> None:
        if self._phase and self._console.is_terminal:
            self.say(self._describe_phase())

    def _describe_phase(self, progress: str = "") -> str:
        name = ", ".join(filter(None, [self._phase or "Importing vLLM", progress]))
        return f"{name} ({time.monotonic() - self._phase_began:.0f} s)"


def _new_log_file() -> tuple[int, Path]:
    """Create a log and delete the oldest. Only its owner may read it, as vLLM logs its options."""
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "thinkserve")
    folder.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.glob("start-*.log"))[: 1 - _LOGS_KEPT]:
        old.unlink(missing_ok=True)
    fd, path = tempfile.mkstemp(".log", time.strftime("start-%Y%m%d-%H%M%S-"), folder)
    return fd, Path(path)
