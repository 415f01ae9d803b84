"""The trace format: each line is one full, uninterrupted run, with what its probes found."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from cluster.messages import AnswerKind, ToolDefaults
from deployments.adaptive.reading.structured import read_calls
from thinkserve.bench.common.grading import Grader
from thinkserve.bench.common.jsonl import read_jsonl
from thinkserve.bench.common.validation import validated
from thinkserve.errors import UserError

VERSION = 1

# Rounding can leave a certain token's logprob a hair above zero.
Logprob = Annotated[float, Field(le=1e-3)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)


class RecordedProbe(_Record):
    """Holds either `text`, or `answer` with `tokens` and `logprobs`."""

    position: NonNegativeInt
    """How many tokens the run had generated when the probe was sent."""
    cost: NonNegativeInt
    """How many tokens it generated."""
    text: str | None = None
    answer: str | None = None
    tokens: list[str] | None = None
    logprobs: list[Logprob] | None = None
    closed_thinking: bool = False

    @model_validator(mode="after")
    def _has_a_reply(self) -> Self:
        if self.text is None and self.logprobs is None:
            raise ValueError("needs either text, or answer and logprobs")
        if self.text is None and self.answer is None and self.tokens is None:
            raise ValueError("has logprobs but no answer")
        if self.tokens and self.logprobs is not None and len(self.tokens) != len(self.logprobs):
            raise ValueError(f"has {len(self.tokens)} tokens but {len(self.logprobs)} logprobs")
        return self


class Trace(_Record):
    version: int = VERSION
    id: str
    """Names the problem. Runs that share it are resampled and held out together."""
    seed: int | None = None
    dataset: str = ""
    model: str
    kind: AnswerKind = "short"
    grader: Grader = "math"
    gold: str | None = None
    final_answer: str
    correct: bool = False
    tokens: PositiveInt
    answer_tokens: NonNegativeInt
    """How many of `tokens` follow the thinking. All of them do if the model did not think."""
    thinking_start: NonNegativeInt | None = None
    """The position after the marker that opened the thinking, or 0 if the prompt opened it."""
    probes: list[RecordedProbe]
    guess: RecordedProbe | None = None
    """For a short answer, the probe at the very start of the thinking, which a draft must match."""
    draft: RecordedProbe | None = None
    """What the model wrote after an empty thinking block. `closed_thinking` says that it ended."""
    closing_tokens: PositiveInt | None = None
    """How many tokens closed that block."""
    defaults: ToolDefaults | None = None
    """For each of the request's tools, the arguments that have a default, with its value."""
    cuts: list[tuple[NonNegativeInt, str]] = []
    """Positions, and what a fixed thinking budget would have answered at each."""
    prompt: str | None = None
    """The suffix that the probes used, if not the method's own."""
    suffix_tokens: PositiveInt | None = None
    """How many tokens each probe appended. Older traces do not say."""
    problem: str | None = None
    text: str | None = None
    truncated: bool | None = None
    """Whether the run ended because it ran out of tokens. Older traces do not say."""

    @property
    def is_truncated(self) -> bool:
        """If the trace does not say, a run counts only if it ended mid-thought with no answer."""
        if self.truncated is None:
            return not (self.answer_tokens or self.final_answer)
        return self.truncated

    @property
    def is_comparable(self) -> bool:
        """Whether it has a final answer that an exit's can be compared with."""
        # Some traces give a run that ended mid-thought the last number that it happened to write.
        has_ended = self.answer_tokens > 0 if self.truncated is None else not self.truncated
        return has_ended and bool(self.final_answer) and self.kind != "open"

    @property
    def thinking_tokens(self) -> int:
        return self.tokens - self.answer_tokens

    @property
    def thinks(self) -> bool:
        return self.thinking_tokens > 0

    def without_defaults(self, answer: str) -> str:
        """An answer as it is compared. A trace keeps calls as they were written, for grading."""
        return (read_calls(answer, self.defaults) if self.defaults else "") or answer

    @field_validator("final_answer", mode="before")
    @classmethod
    def _null_is_no_answer(cls, answer: object) -> object:
        return "" if answer is None else answer

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.answer_tokens > self.tokens:
            raise ValueError(f"answer_tokens {self.answer_tokens} is above tokens {self.tokens}")
        for name, reply in (("guess", self.guess), ("draft", self.draft)):
            if reply and not (reply.cost == len(reply.tokens or ()) == len(reply.logprobs or ())):
                raise ValueError(f"{name} needs {reply.cost} tokens and logprobs, as its cost says")
        self.probes.sort(key=lambda probe: probe.position)
        self.cuts.sort()
        return self

    def as_line(self) -> str:
        """The line to write to a trace file, with its newline."""
        ungraded = {"correct", "grader"} if self.gold is None else None
        return self.model_dump_json(exclude=ungraded, exclude_none=True) + "\n"


def read_traces(path: Path) -> list[Trace]:
    """Every run in the file, which may be empty. Anything wrong raises `UserError`."""
    traces = []
    for number, record in read_jsonl(path):
        version = record.get("version", 1)  # The first files had no such field.
        if version != VERSION:
            raise UserError(
                f"{path}, line {number}: trace version {version!r} is not supported; "
                f"this thinkserve reads version {VERSION}"
            )
        traces.append(validated(Trace, record, f"{path}, line {number}: "))
    return traces
