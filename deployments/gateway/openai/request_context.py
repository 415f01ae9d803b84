"""What an HTTP request passes through vLLM's code to the token streams, and gets back."""

from dataclasses import dataclass, field
from typing import Any, Self

from cluster.messages import LoopOptions, LoopReport

CONTEXT_KEY = "thinkserve"


@dataclass
class Choice:
    engine: str = ""
    report: LoopReport | None = None


@dataclass
class RequestContext:
    """It travels in the sampling params' `extra_args`, which a client's `vllm_xargs` also fill.

    JSON cannot express this type, so a client cannot forge one.
    """

    options: LoopOptions | None
    deadline: float | None
    keeps_chunks: bool = False
    """Whether the stream's tokens must not be merged under load."""
    choices: list[Choice] = field(default_factory=list, repr=False)
    """vLLM submits prompts, and each prompt's samples, in order: this is the response's order."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # vLLM clones sampling params, and all clones must report to one context.
