"""What an HTTP request passes through vLLM's code to the token streams, and gets back."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from vllm.outputs import CompletionOutput

from cluster.messages import LoopOptions, LoopReport

CONTEXT_KEY = "thinkserve"


@dataclass
class Choice:
    engine: str = ""
    report: LoopReport | None = None
    """The latest that the loop has sent."""
    final_report: LoopReport | None = None
    """The one for the client, once the choice has finished."""


@dataclass
class RequestContext:
    """It travels in the sampling params' `extra_args`, which a client's `vllm_xargs` also fill.

    JSON cannot express this type, so a client cannot forge one.
    """

    options: LoopOptions | None
    deadline: float | None
    keeps_chunks: bool = False
    """Whether the stream's tokens must not be merged under load."""
    sets_own_reserve: bool = False
    """Whether the request gave an `answer_reserve`, and so asked for its thinking to be cut."""
    count: Callable[[Self, int], None] = field(default=lambda *_: None, repr=False)
    """Is called once for each finished choice on which the loop ran, with the choice's index."""
    choices: list[Choice] = field(default_factory=list, repr=False)
    """vLLM submits prompts, and each prompt's samples, in order: this is the response's order."""

    def finish(self, first: int, output: CompletionOutput) -> None:
        """Take a choice's last output, before vLLM makes any API's reply of it.

        `first` is the index in `choices` of the first choice for the same prompt.
        """
        index = first + output.index
        choice = self.choices[index]
        if (report := choice.report) is None or output.finish_reason in ("abort", "error"):
            return
        if (report.exit, report.reason) == ("early", "max_tokens") and not self.sets_own_reserve:
            # A rescued answer is often a guess, so the client must still see that it hit the limit.
            output.finish_reason, output.stop_reason = "length", None
        if output.finish_reason == "length" and report.exit != "early":
            report = replace(report, exit="length")
        choice.final_report = report
        self.count(self, index)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # vLLM clones sampling params, and all clones must report to one context.
