"""The figures of `bench votes`: a vote beside the plain majority of the same samples."""

import math
from collections.abc import Sequence
from random import Random
from statistics import fmean

import numpy as np

from deployments.adaptive.votes.rule import VoteRule
from thinkserve.bench.common.intervals import paired_interval, ratio_interval, share_interval
from thinkserve.bench.votes.recordings import RecordedProblem, Recording
from thinkserve.bench.votes.replay import VoteOutcome, plain_majority, replay_vote
from thinkserve.reporting import Result

VOTES_A_FILE = 3000
"""By default, problems are shuffled until a file gives this many votes. The error from shuffling is
then far below the error from the choice of problems."""

_MEANS = (
    *("accuracy", "majority_accuracy", "tokens_ratio", "latency_ratio", "accuracy_points"),
    *("changed", "started", "single_accuracy", "points_over_single", "tokens_over_single"),
)


def file_figures(
    recording: Recording, votes: int, rule: VoteRule, shuffles: int | None, seed: int
) -> Result:
    """Intervals resample problems, because votes on the same problem are not independent."""
    problems = recording.problems
    shuffles = shuffles or math.ceil(VOTES_A_FILE / len(problems))
    random = Random(seed)
    means = [_problem_means(problem, votes, rule, shuffles, random) for problem in problems]
    column = {name: [each[name] for each in means] for name in means[0]}
    figures: Result = {
        "file": str(recording.path),
        "problems": len(problems),
        "shuffles": shuffles,
        "effort": recording.effort,
        "started": fmean(column["started"]),
        "changed": fmean(column["changed"]),
        "changed_95": share_interval(column["changed"]),
    }
    for name, above, below in (
        ("tokens_ratio", "tokens", "majority_tokens"),
        ("latency_ratio", "latency", "majority_latency"),
        ("tokens_over_single", "tokens", "single_tokens"),
    ):
        figures[name] = sum(column[above]) / sum(column[below])
        figures[f"{name}_95"] = ratio_interval(column[above], column[below])
    if not problems[0].is_graded:
        return figures
    for name in ("accuracy", "majority_accuracy", "single_accuracy"):
        figures |= {name: fmean(column[name]), f"{name}_95": share_interval(column[name])}
    for name, baseline in (
        ("accuracy_points", "majority_accuracy"),
        ("points_over_single", "single_accuracy"),
    ):
        interval = paired_interval(column["accuracy"], column[baseline])
        figures[name] = 100 * (figures["accuracy"] - figures[baseline])
        figures[f"{name}_95"] = [100 * end for end in interval]
    return figures


def means_over_files(files: Sequence[Result]) -> Result:
    """Each file counts once, however many problems it has."""
    return {name: fmean(each[name] for each in files) for name in _MEANS if name in files[0]}


def _problem_means(
    problem: RecordedProblem, votes: int, rule: VoteRule, shuffles: int, random: Random
) -> dict[str, float]:
    rows = []
    for _ in range(shuffles):
        order = random.sample(range(len(problem.runs)), votes)
        vote = replay_vote([problem.runs[index] for index in order], rule, problem.is_same)
        full = plain_majority([problem.full_runs[index] for index in order], problem.is_same)
        answers = _answer(vote), _answer(full)
        is_changed = not problem.is_same(*answers) if all(answers) else any(answers)
        rows.append((is_changed, vote.started, *_score(vote), *_score(full)))
    names = ("accuracy", "tokens", "latency")
    headings = ("changed", "started", *names, *(f"majority_{name}" for name in names))
    return dict(zip(headings, np.mean(rows, axis=0).tolist(), strict=True)) | {
        "single_accuracy": fmean(run.is_right for run in problem.full_runs),
        "single_tokens": fmean(run.tokens for run in problem.full_runs),
    }


def _answer(outcome: VoteOutcome) -> str:
    return outcome.winner.answer if outcome.winner else ""


def _score(outcome: VoteOutcome) -> tuple[bool, int, int]:
    return outcome.winner is not None and outcome.winner.is_right, outcome.tokens, outcome.latency
