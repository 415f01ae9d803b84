"""Which tokens of a finished run are its thinking. A client has only their text to go by."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

_CALL_START = "<tool_call>"


@dataclass(frozen=True, slots=True)
class Thinking:
    start: int | None
    """The position after the opening marker, or 0 if the prompt has it. None if neither has."""
    end: int
    """The position of what ends it. 0 if the model did not think."""


def start_marker_for(end_marker: str) -> str:
    """`<think>` for `</think>`, and `[THINK]` for `[/THINK]`."""
    return end_marker.replace("/", "", 1)


def find_thinking(
    prompt_end: str,
    pieces: Sequence[str],
    markers: tuple[str, str],
    has_tools: bool,
    is_marked: bool,
) -> Thinking:
    """`is_marked` says that the model puts its thinking in markers. If not, all of it counts."""
    opening, closing = markers
    text, start = "".join(pieces), None
    if prompt_end.rstrip().endswith(opening):
        start = 0
    elif text.lstrip().startswith(opening):
        marker_end = text.index(opening) + len(opening)
        start = 1 + sum(end < marker_end for end in accumulate(map(len, pieces)))
    elif is_marked and closing not in text:
        return Thinking(None, 0)
    endings = (closing, _CALL_START) if has_tools else (closing,)
    return Thinking(start, min(tokens_before(each, pieces) for each in endings))


def tokens_before(marker: str, pieces: Sequence[str]) -> int:
    """How many of `pieces` end before `marker` starts. All of them if it never comes."""
    start = "".join(pieces).find(marker)
    return len(pieces) if start < 0 else sum(end <= start for end in accumulate(map(len, pieces)))
