"""What one HTTP request tells the token layer, and hears back, past vLLM's own code."""

from dataclasses import dataclass, field
from typing import Any, Self

from deployments.adaptive.config import Options, Report

TICKET_KEY = "thinkserve"


@dataclass
class Choice:
    engine: str = ""
    report: Report | None = None


@dataclass
class Ticket:
    """Rides in `vllm_xargs`, the one request field that reaches the sampling params.

    JSON cannot express this type, so a client cannot forge one.
    """

    options: Options | None
    deadline: float | None
    keeps_chunks: bool = False
    """Whether the stream's tokens must not be merged under load."""
    choices: list[Choice] = field(default_factory=list, repr=False)
    """vLLM submits prompts, and each prompt's samples, in order: this is the response's order."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # vLLM clones sampling params, and all clones must report to one ticket.
