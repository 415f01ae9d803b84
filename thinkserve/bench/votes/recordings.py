"""Read a samples file or a trace file, as graded runs of each problem."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from cluster.messages import AnswerKind
from deployments.adaptive.config import options_for
from deployments.adaptive.methods import Method, method_for
from deployments.adaptive.reading.final import is_unchanged
from deployments.adaptive.reading.structured import read_calls
from thinkserve.bench.common.grading import is_correct
from thinkserve.bench.common.jsonl import read_jsonl
from thinkserve.bench.common.samples_file import VERSION, RecordedSample, SampledProblem
from thinkserve.bench.common.validation import validated
from thinkserve.bench.traces import scoring
from thinkserve.bench.traces.format import Trace, read_traces
from thinkserve.bench.traces.settings import settings_from_flags
from thinkserve.bench.votes.replay import IsSame, Run
from thinkserve.errors import UserError

NO_EXIT = "off"


@dataclass(frozen=True, slots=True)
class RecordedProblem:
    name: str
    """How an error refers to it."""
    is_same: IsSame
    is_graded: bool
    full_runs: Sequence[Run]
    """What a plain majority counts."""
    runs: Sequence[Run]
    """What a vote counts: the same runs, after early exit if they are traces."""


@dataclass(frozen=True, slots=True)
class Recording:
    path: Path
    problems: Sequence[RecordedProblem]
    effort: str | None = None
    """The effort at which its traces were replayed. None for a samples file."""


def read_recording(path: Path, effort: str) -> Recording:
    """Anything wrong with the file raises `UserError`. `effort` applies only to traces."""
    records = list(read_jsonl(path))
    if not records:
        raise UserError(f"{path} holds no problems")
    if "probes" in records[0][1]:
        return Recording(path, _traced(path, read_traces(path), effort), effort)
    return Recording(path, [_sampled(f"{path}, line {number}", each) for number, each in records])


def _sampled(place: str, record: dict[str, Any]) -> RecordedProblem:
    if (version := record.get("version", VERSION)) != VERSION:
        raise UserError(
            f"{place}: samples version {version!r} is not supported; "
            f"this thinkserve reads version {VERSION}"
        )
    if not isinstance(record.get("samples"), list):
        raise UserError(
            f"{place}: needs a list of `samples`, as `bench batch --record-samples` writes"
        )
    problem = validated(SampledProblem, record, f"{place}: ")
    runs = [_sampled_run(sample, problem) for sample in problem.samples]
    return RecordedProblem(place, _comparison(problem.kind), bool(problem.gold), runs, runs)


def _sampled_run(sample: RecordedSample, problem: SampledProblem) -> Run:
    written = sample.answer or ""
    is_right = is_correct(written, problem.gold, problem.grader) if problem.gold else False
    answer = read_calls(written, problem.defaults) if problem.defaults else ""
    return Run(answer or written, sample.tokens, is_right, sample.truncated)


def _traced(path: Path, traces: Sequence[Trace], effort: str) -> list[RecordedProblem]:
    if len(models := sorted({trace.model for trace in traces})) > 1:
        raise UserError(f"{path} mixes runs of {' and '.join(models)}: give each its own file")
    method = None if effort == NO_EXIT else _method(traces, effort)
    by_id = defaultdict(list)
    for trace in traces:
        by_id[trace.id].append(trace)
    return [
        RecordedProblem(
            f"{path}, problem {id_}",
            _comparison(group[0].kind),
            all(trace.gold is not None for trace in group),
            [_run(trace, None) for trace in group],
            [_run(trace, method) for trace in group],
        )
        for id_, group in by_id.items()
    ]


def _method(traces: Sequence[Trace], effort: str) -> Method:
    """The stop rule of a server for the recorded model, as far as the probes allow."""
    has_logprobs = all(probe.logprobs is not None for trace in traces for probe in trace.probes)
    method = "answer" if has_logprobs else "prompting"
    settings = settings_from_flags({"method": method, "prompt": traces[0].prompt, "effort": effort})
    return method_for(options_for(settings, traces[0].model))


def _run(trace: Trace, method: Method | None) -> Run:
    outcome = scoring.replay(trace, method, False) if method else scoring.full_run(trace)
    if outcome.exited:
        return Run(trace.without_defaults(outcome.answer), outcome.tokens, outcome.correct)
    # A run that ended mid-thought has no answer, whatever number the trace found in its text.
    answer = trace.without_defaults(trace.final_answer) if trace.is_comparable else ""
    ran_out = trace.is_truncated or not (answer or trace.answer_tokens)
    return Run(answer, outcome.tokens, outcome.correct, ran_out)


@cache
def _comparison(kind: AnswerKind) -> IsSame:
    return cache(partial(is_unchanged, kind))
