"""The samples format, which `bench batch` writes and `bench votes` replays.

Each line is one problem, with the answer and the length of several independent runs.
"""

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from cluster.messages import AnswerKind, ToolDefaults
from thinkserve.bench.common.grading import Grader

VERSION = 1


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True)

    @field_validator("answer", "gold", mode="before", check_fields=False)
    @classmethod
    def _keep_every_digit(cls, value: object) -> object:
        return str(value) if isinstance(value, float) else value


class RecordedSample(_Record):
    answer: str | None
    """Empty or null if the run gave none."""
    tokens: PositiveInt
    """All that was generated for it, probes included."""
    truncated: bool = False
    """Whether it ran out of tokens."""


class SampledProblem(_Record):
    version: int = VERSION
    id: str | None = None
    model: str | None = None
    dataset: str | None = None
    kind: AnswerKind = "short"
    grader: Grader = "math"
    gold: str | None = None
    defaults: ToolDefaults | None = None
    """Those of its tools' arguments. Calls that differ only by them vote together."""
    samples: list[RecordedSample] = Field(min_length=1)

    def as_line(self) -> str:
        """The line to write to a samples file, with its newline."""
        ungraded = {"grader"} if self.gold is None else None
        return self.model_dump_json(exclude=ungraded, exclude_none=True) + "\n"
