"""Saving the runs of a `bench batch` arm as samples, which `bench votes` replays."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from deployments.adaptive.reading.task import task_of
from thinkserve.bench.accuracy.batch_figures import ArmRun
from thinkserve.bench.common.grading import answer_in, for_grading
from thinkserve.bench.common.problems import Problem
from thinkserve.bench.common.samples_file import RecordedSample, SampledProblem
from thinkserve.client.openai_api import Reply
from thinkserve.errors import writing_to


def write_samples(
    folder: Path, run: ArmRun, problems: Sequence[Problem], model: str, dataset: str
) -> Path:
    """Write the arm's file, and return its path. Its replies answer `problems`, which repeat."""
    samples = defaultdict(list)
    for problem, reply in zip(problems, run.replies, strict=True):
        samples[problem.id].append(_sample(problem, reply))
    records = (
        SampledProblem(
            id=problem.id,
            model=model,
            dataset=dataset,
            kind=problem.kind,
            grader=problem.grader,
            gold=problem.gold,
            defaults=task_of(problem.request or {}).tool_defaults or None,
            samples=samples[problem.id],
        )
        for problem in {problem.id: problem for problem in problems}.values()
    )
    path = folder / f"samples.{run.arm.name.replace(':', '-')}.jsonl"
    with writing_to(path):
        path.write_text("".join(record.as_line() for record in records), "utf-8")
    return path


def _sample(problem: Problem, reply: Reply) -> RecordedSample:
    # A grader can find an answer in free text, but a live vote would count that sample as a blank.
    answer = answer_in(for_grading(reply), problem.kind, grader=None)
    truncated = reply.finish_reason == "length"
    return RecordedSample(answer=answer, tokens=max(1, reply.tokens_spent), truncated=truncated)
