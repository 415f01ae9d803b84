"""The figures of `bench batch`: each arm on its own, and compared with the `off` arm."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from deployments.adaptive.reading.final import is_unchanged
from thinkserve.bench.accuracy.arms import OFF, Arm
from thinkserve.bench.common.grading import for_grading
from thinkserve.bench.common.intervals import paired_interval, ratio_interval, share_interval
from thinkserve.bench.common.problems import Problem
from thinkserve.bench.common.publishing import Result
from thinkserve.client.openai_api import Reply

EXITS = ("early", "natural", "length")


@dataclass(frozen=True, slots=True)
class ArmRun:
    arm: Arm
    replies: Sequence[Reply]
    wall_s: float
    was_resumed: bool = False


@dataclass(frozen=True, slots=True)
class _ByProblem:
    """One mean for each problem, because runs of the same problem are not independent."""

    tokens: list[float]
    exited: list[float]
    right: list[float] | None


def compare(runs: Sequence[ArmRun], problems: Sequence[Problem]) -> list[Result]:
    """The figures of each arm. Its replies answer `problems` in order, which may repeat."""
    means = {run.arm.name: _by_problem(run.replies, problems) for run in runs}
    replies = {run.arm.name: run.replies for run in runs}
    arms = [_totals(run) | _votes(run) | _averages(means[run.arm.name]) for run in runs]
    for arm in arms:
        if OFF in means and arm["arm"] != OFF:
            arm |= _against(means[arm["arm"]], means[OFF])
            arm |= _changes(replies[arm["arm"]], replies[OFF], problems)
    return arms


def _totals(run: ArmRun) -> Result:
    replies = run.replies
    truncated = [reply for reply in replies if reply.finish_reason == "length"]
    return {
        "arm": run.arm.name,
        "thinking_token_budget": run.arm.budget,
        "runs": len(replies),
        "wall_s": run.wall_s,
        "resumed": run.was_resumed,
        "tokens": sum(reply.tokens_spent for reply in replies),
        "delivered_tokens": sum(reply.tokens for reply in replies),
        "probe_tokens": sum(reply.probe_tokens for reply in replies),
        "discarded_tokens": sum(reply.discarded_tokens for reply in replies),
        "loop_runs": sum(reply.report is not None for reply in replies),
        "probes": sum(reply.report["probes"] for reply in replies if reply.report),
        "exits": {kind: sum(reply.exit == kind for reply in replies) for kind in EXITS},
        # A run that exits early keeps that exit even if its answer then runs out of tokens.
        "truncated": len(truncated),
        "truncated_after_exit": sum(r.exit == "early" and not r.was_rescued for r in truncated),
        "rescued": sum(reply.was_rescued for reply in truncated),
    }


def _votes(run: ArmRun) -> Result:
    """How many replies came from a vote, and the mean sizes of those votes."""
    votes = [reply.vote for reply in run.replies if reply.vote]
    if not votes and run.arm.votes == 1:
        return {}
    names = ("started", "finished", "agreeing") if votes else ()
    return {"vote": {"runs": len(votes)} | {n: fmean(each[n] for each in votes) for n in names}}


def _averages(arm: _ByProblem) -> Result:
    figures = {
        "mean_tokens": fmean(arm.tokens),
        "mean_tokens_95": ratio_interval(arm.tokens, [1] * len(arm.tokens)),
        "exit_rate": fmean(arm.exited),
        "exit_rate_95": share_interval(arm.exited),
    }
    if arm.right:
        figures |= {"accuracy": fmean(arm.right), "accuracy_95": share_interval(arm.right)}
    return figures


def _against(arm: _ByProblem, off: _ByProblem) -> Result:
    saved = [full - spent for full, spent in zip(off.tokens, arm.tokens, strict=True)]
    figures: Result = {
        "tokens_saved": sum(saved) / sum(off.tokens),
        "tokens_saved_95": ratio_interval(saved, off.tokens),
    }
    if arm.right and off.right:
        figures["accuracy_points"] = 100 * (fmean(arm.right) - fmean(off.right))
        figures["accuracy_points_95"] = [100 * end for end in paired_interval(arm.right, off.right)]
    return figures


def _changes(arm: Sequence[Reply], off: Sequence[Reply], problems: Sequence[Problem]) -> Result:
    """The share of answers that differ from `off`'s, among those that `off` finished."""
    compared = [
        (problem, not is_unchanged(problem.kind, problem.answer_in(for_grading(reply)), final))
        for reply, full, problem in zip(arm, off, problems, strict=True)
        if full.finish_reason != "length" and (final := problem.answer_in(full))
    ]
    figures: Result = {"uncomparable": len(problems) - len(compared)}
    if changes := _means([each for each, _ in compared], [each for _, each in compared]):
        figures |= {"changed": fmean(changes), "changed_95": share_interval(changes)}
    return figures


def _means(problems: Sequence[Problem], values: Iterable[float]) -> list[float]:
    groups = defaultdict(list)
    for problem, value in zip(problems, values, strict=True):
        groups[problem.id].append(value)
    return [fmean(group) for group in groups.values()]


def _by_problem(replies: Sequence[Reply], problems: Sequence[Problem]) -> _ByProblem:
    means = partial(_means, problems)
    grades = [
        problem.is_solved_by(for_grading(reply))
        for reply, problem in zip(replies, problems, strict=True)
        if problem.gold is not None
    ]
    return _ByProblem(
        tokens=means(reply.tokens_spent for reply in replies),
        exited=means(reply.exit == "early" for reply in replies),
        right=means(grades) if grades else None,
    )
