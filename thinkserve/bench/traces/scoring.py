"""What a stop rule, or a fixed budget, would have spent and answered on recorded runs."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from cluster.messages import ExitReason, LoopOptions
from deployments.adaptive.audit.draft_scoring import cost_at
from deployments.adaptive.cutoffs.token_limit import tokens_for_answer
from deployments.adaptive.methods import Method, Probe, WholeAnswer, method_for
from deployments.adaptive.reading.final import is_unchanged
from deployments.adaptive.schedule import tokens_to_confirm
from thinkserve.bench.common.grading import is_correct
from thinkserve.bench.common.intervals import ratio_interval
from thinkserve.bench.traces.drafted import draft_of
from thinkserve.bench.traces.format import Trace
from thinkserve.bench.traces.probes import CLOSING_TOKENS, options_for_run, probes_sent

Runs = NDArray[np.bool_] | NDArray[np.intp] | slice
ALL = slice(None)

_FOLDS = 5


@dataclass(frozen=True, slots=True)
class RunOutcome:
    """One run under one stop rule or budget."""

    tokens: int
    """All that was generated, probes included."""
    correct: bool
    probe_tokens: int = 0
    """What probes and drafts generated that the client did not get."""
    exited: bool = False
    position: int = field(default=0, compare=False)
    """Where the thinking was closed, if it exited."""
    changed: bool = field(default=False, compare=False)
    """Whether it exited with another answer than the full run's."""
    prefill_tokens: int = field(default=0, compare=False)
    """The prompt tokens computed for its probes, and for the marker that closed its thinking."""
    uncounted_tokens: int = field(default=0, compare=False)
    """The thinking that an exit at a short answer drops, which `tokens` leaves out."""
    reply_tokens: int = field(default=0, compare=False)
    """The length of the client's reply, if it exited."""
    reason: ExitReason | None = field(default=None, compare=False)
    answer: str = field(default="", compare=False)
    """The answer that it exited with."""
    confidence: float | None = field(default=None, compare=False)
    tried_draft: bool = field(default=False, compare=False)


def full_run(trace: Trace, probe_tokens: int = 0) -> RunOutcome:
    # The trace may have been graded more strictly than we grade exits. So the full run gets our
    # grader too, or every exit would look better than it is.
    correct = trace.correct or _is_right(trace.final_answer, trace)
    return RunOutcome(trace.tokens + probe_tokens, correct, probe_tokens)


def replay(trace: Trace, method: Method, every_probe: bool) -> RunOutcome:
    """Replay one run under `method`, or under a server's choice if its answer is not short."""
    if trace.kind != "short":
        method = method_for(options_for_run(trace, method.options))
    probes: list[Probe] = []
    spent = prefill = 0
    for probe in probes_sent(trace, method, every_probe):
        probes.append(probe)
        spent, prefill = spent + probe.cost, prefill + probe.prefill
        # Thinking goes on while a whole answer is probed, so those tokens are charged too.
        dropped = tokens_to_confirm(probe) if isinstance(method, WholeAnswer) else 0
        is_in_time = not dropped or probe.position + dropped <= trace.thinking_tokens
        if is_in_time and method.is_settled(probes):
            outcome = _settled(trace, probe, spent, prefill)
            return replace(outcome, reason="settled", confidence=float(method.confidence(probes)))
    return replace(full_run(trace, spent), prefill_tokens=prefill)


def _settled(trace: Trace, probe: Probe, spent: int, prefill: int) -> RunOutcome:
    """The exit at `probe`. `spent` and `prefill` are those of all probes, that one included."""
    dropped = tokens_to_confirm(probe)
    if trace.kind == "short":
        outcome = exit_at(trace, probe.position, probe.answer, spent)
        return replace(outcome, prefill_tokens=prefill + CLOSING_TOKENS, uncounted_tokens=dropped)
    # The probe's closing marker and its whole answer are the client's reply.
    written = next(each.answer for each in trace.probes if each.position == probe.position)
    outcome = exit_at(
        trace, probe.position, written or "", spent - probe.cost, probe.prefill + probe.cost
    )
    return replace(outcome, tokens=outcome.tokens + dropped, prefill_tokens=prefill - probe.prefill)


def after_draft(
    trace: Trace, options: LoopOptions, thinking: RunOutcome, max_tokens: int | None = None
) -> RunOutcome:
    """The run's outcome if a draft is tried first. `thinking` is its outcome without one."""
    draft = draft_of(trace, options_for_run(trace, options), max_tokens)
    if draft is None or options.draft_threshold is None:
        return thinking
    cost, outcome = cost_at(draft, trace.kind, options.draft_threshold), thinking
    discarded = cost.spent
    if cost.is_kept and (written := trace.draft):
        answer = written.answer if trace.kind == "tool_call" and written.answer else draft.answer
        start = trace.thinking_start or 0
        outcome = exit_at(trace, start, answer, answer_tokens=draft.lead - start + written.cost)
        confidence = draft.confidences[-1]
        outcome = replace(outcome, reason="draft", confidence=confidence, prefill_tokens=0)
        discarded -= outcome.tokens
    return replace(
        outcome,
        tokens=outcome.tokens + discarded,
        probe_tokens=outcome.probe_tokens + discarded,
        prefill_tokens=outcome.prefill_tokens + cost.computed - cost.spent,
        tried_draft=True,
    )


def exit_at(
    trace: Trace, position: int, answer: str, probing: int = 0, answer_tokens: int | None = None
) -> RunOutcome:
    """Unless `answer_tokens` is given, the answer is taken to be as long as the full run's."""
    length = position + (trace.answer_tokens if answer_tokens is None else answer_tokens)
    changed = not is_unchanged(
        trace.kind, *map(trace.without_defaults, (answer, trace.final_answer))
    )
    # The same call gets the full run's grade. If it is not JSON, it cannot be graded here.
    is_same_call = trace.grader == "call" and not changed
    is_right = full_run(trace).correct if is_same_call else _is_right(answer, trace)
    outcome = RunOutcome(length + probing, is_right, probing, True, position, changed)
    return replace(outcome, prefill_tokens=CLOSING_TOKENS, reply_tokens=length, answer=answer)


def _is_right(answer: str, trace: Trace) -> bool:
    return trace.gold is not None and is_correct(answer, trace.gold, trace.grader)


def cut_off(trace: Trace, max_tokens: int) -> Trace:
    """The run as a server without early exit would end it at `max_tokens`."""
    if trace.tokens <= max_tokens:
        return trace
    answer_tokens = max(0, max_tokens - trace.thinking_tokens)
    lost = {"final_answer": "", "correct": False, "truncated": True}
    return trace.model_copy(update={"tokens": max_tokens, "answer_tokens": answer_tokens} | lost)


def replay_under_limit(
    trace: Trace, method: Method, every_probe: bool, max_tokens: int
) -> RunOutcome:
    """As `replay`, but a run that reaches `max_tokens` is cut early enough for its answer."""
    budget = max_tokens - tokens_for_answer(max_tokens, method.options.answer_reserve)
    in_time = [probe for probe in trace.probes if probe.position < budget]
    outcome = replay(trace.model_copy(update={"probes": in_time}), method, every_probe)
    spent, prefill, dropped = outcome.probe_tokens, outcome.prefill_tokens, 0
    if not outcome.exited and budget < max_tokens < trace.tokens:
        outcome = replace(fixed_budget(trace, budget), reason="max_tokens")
        dropped = max_tokens - budget
        prefill += outcome.prefill_tokens
    if not outcome.exited:
        return replace(full_run(cut_off(trace, max_tokens), spent), prefill_tokens=prefill)
    length = outcome.reply_tokens
    dropped += outcome.tokens - outcome.probe_tokens - length
    correct = outcome.correct and length <= max_tokens  # The answer may still be cut off.
    tokens = min(length, max_tokens) + spent + dropped
    return replace(
        outcome, tokens=tokens, correct=correct, probe_tokens=spent, prefill_tokens=prefill
    )


def fixed_budget(trace: Trace, budget: int) -> RunOutcome:
    """Close the thinking after `budget` tokens, and take the answer of the last cut before."""
    if trace.thinking_tokens <= budget:
        return full_run(trace)
    cuts_before = bisect_right(trace.cuts, budget, key=lambda cut: cut[0])
    answer = trace.cuts[cuts_before - 1][1] if cuts_before else ""
    return exit_at(trace, budget, answer)


def budget_for(traces: Sequence[Trace], tokens: float) -> int | None:
    """The smallest fixed budget that spends at least `tokens`. None if there are no cuts."""
    budgets = sorted({position for trace in traces for position, _ in trace.cuts})

    def spent(budget: int) -> int:
        return sum(min(budget, trace.thinking_tokens) + trace.answer_tokens for trace in traces)

    if not budgets:
        return None
    index = bisect_left(budgets, tokens, key=spent)
    return budgets[index] if index < len(budgets) else max(t.thinking_tokens for t in traces)


class Score:
    """The outcomes of one stop rule or budget, compared with the full runs."""

    def __init__(self, traces: Sequence[Trace], outcomes: Sequence[RunOutcome]) -> None:
        self.traces = traces
        self.outcomes = outcomes
        self.tokens = np.array([outcome.tokens for outcome in outcomes])
        self.computed = self.tokens + [o.prefill_tokens + o.uncounted_tokens for o in outcomes]
        self.correct = np.array([outcome.correct for outcome in outcomes], float)
        self.changed = np.array([outcome.changed for outcome in outcomes], float)
        self.comparable = np.array([trace.is_comparable for trace in traces])
        self.full_tokens = np.array([trace.tokens for trace in traces])
        self.full_correct = np.array([full_run(trace).correct for trace in traces], float)
        self.problems = np.unique([trace.id for trace in traces], return_inverse=True)[1]

    @property
    def is_graded(self) -> bool:
        return all(trace.gold is not None for trace in self.traces)

    def saved(self, runs: Runs = ALL) -> float:
        """The share of generated tokens saved, net of the probes' replies."""
        return float(1 - self.tokens[runs].sum() / self.full_tokens[runs].sum())

    def points(self, runs: Runs = ALL) -> float:
        """The change in accuracy, in percentage points."""
        return float(100 * (self.correct[runs] - self.full_correct[runs]).mean())

    def means_by_problem(self, values: NDArray, runs: Runs = ALL) -> list[float]:
        counts = np.bincount(self.problems[runs])
        sums = np.bincount(self.problems[runs], values[runs])
        return list(sums[counts > 0] / counts[counts > 0])

    @property
    def compute_saved(self) -> float:
        """As `saved`, and also net of the probes' prefill and of the thinking that exits drop."""
        return float(1 - self.computed.sum() / self.full_tokens.sum())

    @property
    def probe_cost(self) -> float:
        """The tokens computed for probes and closing markers, for each other token generated."""
        replies = sum(outcome.probe_tokens for outcome in self.outcomes)
        prefill = sum(outcome.prefill_tokens for outcome in self.outcomes)
        return float((replies + prefill) / (self.tokens.sum() - replies))

    @property
    def exit_rate(self) -> float:
        return float(np.mean([outcome.exited for outcome in self.outcomes]))

    @property
    def overhead(self) -> float:
        """The probes' share of all tokens, over the runs that never exit."""
        stayed = [outcome for outcome in self.outcomes if not outcome.exited]
        return sum(o.probe_tokens for o in stayed) / max(1, sum(o.tokens for o in stayed))

    def interval(self, numerator: NDArray, denominator: NDArray | float = 1) -> tuple[float, float]:
        """A 95% bootstrap interval for a ratio of sums. Problems are resampled, not runs."""
        above = np.bincount(self.problems, numerator)
        below = np.bincount(self.problems, np.broadcast_to(denominator, numerator.shape))
        return ratio_interval(above.tolist(), below.tolist())

    def folds(self) -> list[NDArray[np.bool_]]:
        """Masks that split the runs for cross-validation, with each problem's runs together."""
        shuffled = np.random.default_rng(0).permutation(self.problems.max() + 1)
        fold = shuffled[self.problems] % _FOLDS
        return [fold == each for each in np.unique(fold)]


def score(
    traces: Sequence[Trace],
    method: Method,
    every_probe: bool = False,
    max_tokens: int | None = None,
) -> Score:
    """Replay every trace. With `max_tokens`, compare with runs that are cut off there."""
    outcomes = []
    for trace in traces:
        if max_tokens is None:
            thinking = replay(trace, method, every_probe)
        else:
            thinking = replay_under_limit(trace, method, every_probe, max_tokens)
        outcomes.append(after_draft(trace, method.options, thinking, max_tokens))
    return Score([cut_off(each, max_tokens) for each in traces] if max_tokens else traces, outcomes)


def cross_validate(any_score: Score, choose: Callable[[Runs], Score | None]) -> Score:
    """Each run's outcome under the rule that `choose` picks without seeing its problem."""
    outcomes = [full_run(trace) for trace in any_score.traces]
    for held_out in any_score.folds():
        if not held_out.all() and (chosen := choose(~held_out)):
            for run in np.flatnonzero(held_out):
                outcomes[run] = chosen.outcomes[run]
    return Score(any_score.traces, outcomes)
