"""Score one full run: where each threshold and cap would have stopped it, and with which answer."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from cluster.messages import Audit, Draft, DraftAudit, Effect, ExitReason, LoopOptions, Probe
from deployments.adaptive.audit.draft_scoring import compute_wasted, draft_audit_of
from deployments.adaptive.audit.thresholds import CAPS, COLUMNS, THRESHOLDS, level_of
from deployments.adaptive.methods import method_for
from deployments.adaptive.reading.final import answer_of, is_unchanged
from deployments.adaptive.schedule import tokens_to_confirm
from deployments.adaptive.under_load import meets_cap

RESCUES = ("max_tokens", "unclosed")
"""The exits that are taken only once the reply is lost."""
_CLOSING_TOKENS = 1
_ENDING_CHARACTERS = 200
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)[,. ](?=\d{3}\b)")


@dataclass(frozen=True, slots=True)
class FullRun:
    probes: Sequence[Probe]
    """Those at which an exit was possible."""
    thinking_tokens: int
    tokens: int
    answer: str
    """Empty if it was cut short, or gave nothing that a probe's answer can be compared with."""
    is_lost: bool = False
    """Whether it ran out of tokens, or ended inside its thinking, before any answer."""
    prose: str = ""
    """The text after the thinking, if the model ended it by itself."""
    extra_at_exit: Mapping[int, int] = field(default_factory=dict)
    """By a probe's position, the tokens that an exit there would have cost beyond what `probes`
    show: questions, probes that were sent again, and thinking that ran on during a slow probe."""
    extra_tokens: int = 0
    """What the whole run made an engine compute beyond its output, `probes` and `draft`."""
    draft: Draft | None = None
    """If one was tried, down to the loosest of `DRAFT_THRESHOLDS`."""
    question_tokens: int = 0
    """The part of `extra_tokens` that was computed before the draft, to learn the kind."""
    is_self_contained: bool = True
    """Whether a probe that writes a whole call or object can be delivered as the reply."""

    @property
    def answer_tokens(self) -> int:
        return self.tokens - self.thinking_tokens


def audit_of(run: FullRun, options: LoopOptions) -> Audit:
    """What an exit at each threshold and cap would have done to `run`.

    An exit is charged its probes, the tokens that it drops, and an answer like the run's. That
    answer's prefill is taken to be the last probe's, as both start from the same KV cache. A call
    or an object is not written again: its last probe is the reply.
    """
    assert options.audit is not None
    stops = _stops(run, options)
    is_delivered = options.kind in ("tool_call", "json") and run.is_self_contained
    answer_tokens = _CLOSING_TOKENS if is_delivered else run.answer_tokens

    @cache
    def spent(stop: int | None) -> int:
        if stop is None:
            return run.tokens + sum(probe.cost for probe in run.probes)
        last, probing = run.probes[stop], sum(probe.cost for probe in run.probes[: stop + 1])
        return last.position + probing + tokens_to_confirm(last) + answer_tokens

    overhead = sum(probe.cost + probe.prefill for probe in run.probes) + run.extra_tokens

    @cache
    def computed(stop: int | None) -> int:
        if stop is None:
            return run.tokens + overhead
        last, prefill = run.probes[stop], sum(probe.prefill for probe in run.probes[: stop + 1])
        prefill += 0 if is_delivered else last.prefill
        return spent(stop) + prefill + run.extra_at_exit.get(last.position, 0)

    @cache
    def is_changed(stop: int | None) -> bool:
        return stop is not None and not is_unchanged(
            options.kind, run.probes[stop].answer, run.answer
        )

    @cache
    def is_doubtful(stop: int | None) -> bool:
        return stop is not None and _is_contradicted(run.probes[stop].answer, run, options)

    level = level_of(options.audit.threshold)
    settles_at = None if level is None else stops[level]
    reach = run.thinking_tokens if settles_at is None else run.probes[settles_at].position
    cuts = (blind_cut(run, options, cap) for cap in CAPS if cap < reach)
    return Audit(
        options.audit,
        options.kind,
        run.tokens,
        spent=tuple(map(spent, stops)),
        computed=tuple(map(computed, stops)),
        overhead=overhead + compute_wasted(run.draft),
        exits=tuple(stop is not None for stop in stops),
        changed=tuple(map(is_changed, stops)) if run.answer else None,
        is_lost=run.is_lost,
        blind_cuts=tuple(cuts),
        doubtful=None if run.answer or run.is_lost else tuple(map(is_doubtful, stops)),
        draft=_score_draft(run, options),
    )


def settling_probe(run: FullRun, options: LoopOptions, threshold: float) -> Probe | None:
    """The probe at which `threshold` would have closed the thinking, if any."""
    level = level_of(threshold)
    stop = None if level is None else _stops(run, options)[level]
    return None if stop is None else run.probes[stop]


def differs_from(run: FullRun, reply: str) -> bool:
    """Whether a `reply` that was written after a cut has another short answer than `run`.

    One that cannot be read counts as changed, unless it ends by naming that answer.
    """
    if answer := answer_of("short", reply):
        return not is_unchanged("short", answer, run.answer)
    named = rf"(?<![\w.-]){re.escape(run.answer)}(?!\w|\.\d)"
    return not re.search(named, reply[-_ENDING_CHARACTERS:])


def _score_draft(run: FullRun, options: LoopOptions) -> DraftAudit | None:
    if (draft := run.draft) is None:
        return None
    if run.is_lost or not draft.answer:
        is_changed = False
    elif run.answer:
        is_changed = not is_unchanged(options.kind, draft.answer, run.answer)
    else:
        is_changed = _is_contradicted(draft.answer, run, options)
    return draft_audit_of(draft, options.kind, is_changed, run.question_tokens)


def _is_contradicted(answer: str, run: FullRun, options: LoopOptions) -> bool:
    """Whether the last probe found another answer, or the reply does not mention this number."""
    last = next((probe.answer for probe in reversed(run.probes) if probe.answer), answer)
    is_missing = answer.isdecimal() and run.prose and answer not in _numbers_in(run.prose)
    return bool(is_missing) or not is_unchanged(options.kind, answer, last)


def _numbers_in(text: str) -> list[str]:
    return re.findall(r"\d+", _THOUSANDS_SEPARATOR.sub("", text))


def blind_cut(run: FullRun, options: LoopOptions, position: int) -> Effect | None:
    """The effect of closing the thinking at `position`, going by the last probe before it."""
    saved = run.thinking_tokens - position
    if run.is_lost:
        return Effect(0, saved)
    if options.kind != "short" or not run.answer:
        return None
    before = bisect_right(run.probes, position, key=lambda probe: probe.position)
    guess = run.probes[before - 1].answer if before else ""
    return Effect(not (guess and is_unchanged(options.kind, guess, run.answer)), saved)


def cutoff_effect(
    run: FullRun, options: LoopOptions, reason: ExitReason, position: int
) -> Effect | None:
    """The effect of a cutoff at `position`, or None if it is not known.

    A rescue changes no reply that had an answer. Its cost is not known before it is made.
    """
    return Effect(0, 0) if reason in RESCUES else blind_cut(run, options, position)


def unscored(options: LoopOptions) -> Audit | None:
    """The audit of a request whose end AdaptiveCompute did not see, as at a stop string."""
    if options.audit is None:
        return None
    nothing = (0,) * COLUMNS
    return Audit(options.audit, options.kind, 0, nothing, nothing, 0, (False,) * COLUMNS, None)


def _stops(run: FullRun, options: LoopOptions) -> list[int | None]:
    """For each column, the index of the probe that ends the thinking.

    A stricter threshold never comes first, so only the loosest that is left is tried.
    """
    waiting = [method_for(replace(options, threshold=each)) for each in THRESHOLDS]
    settled: list[int | None] = [None] * len(THRESHOLDS)
    capped: list[int | None] = []
    for index, probe in enumerate(run.probes):
        if probe.position + tokens_to_confirm(probe) > run.thinking_tokens:
            break
        while waiting and waiting[-1].is_settled(run.probes[: index + 1]):
            waiting.pop()
            settled[len(waiting)] = index
        capped += [index for cap in CAPS[len(capped) :] if meets_cap(probe, cap)]
    return settled + capped + [None] * (len(CAPS) - len(capped))
