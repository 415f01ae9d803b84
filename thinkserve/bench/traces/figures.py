"""The figures that `bench replay` reports of a score: in all, and for each kind of answer."""

from itertools import compress
from statistics import fmean
from typing import get_args

from cluster.messages import AnswerKind
from deployments.adaptive.reading.final import NO_CALL
from thinkserve.bench.common.intervals import exact_interval, paired_interval, share_interval
from thinkserve.bench.traces.scoring import Score
from thinkserve.reporting import Result


def baseline_of(score: Score) -> Result:
    if not score.is_graded:
        return {}
    return {
        "baseline_accuracy": float(score.full_correct.mean()),
        "baseline_accuracy_95": share_interval(score.means_by_problem(score.full_correct)),
    }


def figures_of(score: Score) -> Result:
    figures: Result = {
        "tokens_saved": score.saved(),
        "tokens_saved_95": score.interval(score.full_tokens - score.tokens, score.full_tokens),
        "compute_saved": score.compute_saved,
        "compute_saved_95": score.interval(score.full_tokens - score.computed, score.full_tokens),
        "probe_cost": score.probe_cost,
    }
    if changes := score.means_by_problem(score.changed, score.comparable):
        figures |= {"changed": fmean(changes), "changed_95": share_interval(changes)}
    if not score.is_graded:
        return figures
    return figures | {
        "accuracy": float(score.correct.mean()),
        "accuracy_95": share_interval(score.means_by_problem(score.correct)),
        "accuracy_points": score.points(),
        "accuracy_points_95": score.interval(100 * (score.correct - score.full_correct)),
    }


def by_kind(score: Score) -> dict[str, Result]:
    """Each kind's figures. Its `thinking` has them again, for only the runs that think."""
    groups = {}
    for kind in get_args(AnswerKind):
        if of_kind := _part(score, [trace.kind == kind for trace in score.traces]):
            thinking = _part(of_kind, [trace.thinks for trace in of_kind.traces])
            groups[kind] = _of_group(of_kind) | {"thinking": thinking and _of_group(thinking)}
    return groups


def _part(score: Score, belongs: list[bool]) -> Score | None:
    traces, outcomes = compress(score.traces, belongs), compress(score.outcomes, belongs)
    return Score(list(traces), list(outcomes)) if any(belongs) else None


def _of_group(score: Score) -> Result:
    """A group may be small, so its intervals are ones that stay wide when nothing changed."""
    figures = {
        "runs": len(score.traces),
        "compared": int(score.comparable.sum()),
        "changed_runs": int(score.changed[score.comparable].sum()),
        "settled": sum(outcome.reason == "settled" for outcome in score.outcomes),
        **_draft_counts(score),
        **baseline_of(score),
        **figures_of(score),
    }
    if changes := score.means_by_problem(score.changed, score.comparable):
        figures["changed_95"] = exact_interval(changes)
    if score.is_graded:
        early, full = map(score.means_by_problem, (score.correct, score.full_correct))
        figures["accuracy_points_95"] = tuple(100 * end for end in paired_interval(early, full))
    return figures


def _draft_counts(score: Score) -> Result:
    kept = [outcome.reason == "draft" for outcome in score.outcomes]
    counts = {
        "drafts_kept": sum(kept),
        "drafts_discarded": sum(outcome.tried_draft for outcome in score.outcomes) - sum(kept),
    }
    if score.traces[0].kind == "tool_call":
        no_call = [trace.final_answer == NO_CALL for trace in score.traces]
        counts["runs_without_call"] = sum(no_call)
        counts["calls_added"] = sum(map(all, zip(no_call, kept, strict=True)))
    return counts
