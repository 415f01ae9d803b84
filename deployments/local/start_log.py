"""Read the log of a start: how far it has come, what a user should see, and why it failed."""

import re
from dataclasses import dataclass, field

from deployments.tracebacks import COLOUR, EXCEPTION

_PROCESS_NAMES = re.compile(r"^(?:\([^()]*pid=[^()]*\) )*")
_REPEATS = re.compile(r" \[repeated \d+x across cluster\].*")
_SERVES_FORMAT = re.compile(r"([A-Z]+) \d{4}-\S+ \S+ \S+ \S+ -- (.*)")
_VLLMS_FORMAT = re.compile(r"([A-Z]+) \d\d-\d\d \S+ \[\S+\] (.*)")
_RAYS_FORMAT = re.compile(r"\d{4}-\S+ \S+\t([A-Z]+) \S+ -- (?:WARNING: )?(.*)")

_PHASES = {
    "Checking the settings": r"Checking the settings\.",
    "Starting Ray": r"Starting .* group\(s\)|Started a local Ray instance",
    "Starting the replicas": r"Deploying new version of",
    "Starting the engines": r"Rank \d+ is loading",
    "Loading the weights": r"Loading model from scratch|Starting to load model|checkpoint shards",
    "Compiling and warming up": r"Model loading took|Dynamo bytecode|KV cache size",
    "Capturing CUDA graphs": r"Capturing .*CUDA graphs",
    "Starting the Gateway": r"Rank \d+ of group \S+ is ready",
}
"""The phases in order, each with a pattern for the lines that show it has begun."""
_PROGRESS_BAR = re.compile(r"\d+%.*?\|\s*([\d.]+\w*/[\d.]+\w*) \[")

_SHOWN_INFO = re.compile(r"Starting .* group\(s\)")
_NOTHING_TO_DO = re.compile(
    r"is deprecated and will be removed"
    r"|Default vLLM sampling parameters|Disabling the extensible KV cache"
    r"|Inductor compilation was disabled"
    r"|Triton (is |not )|Reducing Torch parallelism|Failed to update the"
)
"""Warnings that a healthy start gives, and on which a user cannot act."""
_LONGEST_MESSAGE = 400
WARNING = "Warning: "


@dataclass
class StartLog:
    phase: str = ""
    progress: str = ""
    """The count of the phase's progress bar, if it has one."""
    is_ready: bool = False
    last_error: str = ""
    _shown: set[str] = field(default_factory=set)

    def read(self, raw_line: str) -> str | None:
        """Take the next line, and return what to show of it. Repeats, as from ranks, are hidden."""
        line = _REPEATS.sub("", _PROCESS_NAMES.sub("", COLOUR.sub("", raw_line))).rstrip()
        self._follow_phase(line)
        self.is_ready |= "' is ready at " in line
        formats = _SERVES_FORMAT, _VLLMS_FORMAT, _RAYS_FORMAT
        parts = next(filter(None, (each.fullmatch(line) for each in formats)), None)
        level, message = parts.groups() if parts else ("", line)
        if EXCEPTION.match(message):
            self.last_error = message

        if level == "INFO" and _SHOWN_INFO.match(message):
            return message
        # Errors come as tracebacks. The one that ends the start is shown then.
        if level == "WARNING" and not _NOTHING_TO_DO.search(message):
            return self._unless_shown(WARNING + message)
        return None

    def _follow_phase(self, line: str) -> None:
        """Move on to any later phase that `line` begins. So the fastest rank sets the phase."""
        names = list(_PHASES)
        for name in names[names.index(self.phase) if self.phase else 0 :]:
            if re.search(_PHASES[name], line):
                if name != self.phase:
                    self.phase, self.progress = name, ""
                if bar := _PROGRESS_BAR.search(line):
                    self.progress = bar[1]

    def _unless_shown(self, message: str) -> str | None:
        if (without_numbers := re.sub(r"\d+", "", message)) in self._shown:
            return None
        self._shown.add(without_numbers)
        return message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}..."
