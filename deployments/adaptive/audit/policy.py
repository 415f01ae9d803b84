"""What the settings and the audits so far mean for the next request."""

import hashlib
from dataclasses import replace
from functools import cached_property

from cluster.messages import AnswerKind, AuditPlan, LoopOptions
from deployments.adaptive.audit.calibration import fewest_audits
from deployments.adaptive.audit.draft_choice import Calibration, DraftTerms, calibrate
from deployments.adaptive.audit.ledger import FIRST_AUDITS, Ledger
from deployments.adaptive.audit.thresholds import DRAFT_LEVELS
from deployments.adaptive.config import (
    AdaptiveSettings,
    SettingsWithOwnThreshold,
    can_judge_drafts,
    options_for,
)
from deployments.adaptive.drafts import DRAFT_THRESHOLDS

_MOST_FIRST_AUDITS = 2000
"""While no threshold is shown to be safe, every request is audited up to this many."""
_WRITTEN_SHARE = 0.25
"""Of the audits of short answers after the first, those that also write the answer after a cut."""
_WHOLE_PROBES = "sampled as the request is, and delivered"
"""Part of every rule. Change it whenever probes for calls and objects come to sample otherwise."""


def how_it_probes(options: LoopOptions) -> tuple[object, ...]:
    """The options that decide what the probes find, and so must match those that were audited."""
    window = options.window if options.method == "prompting" else None
    return options.method, options.prompt, options.token_interval, window


def rule_of(settings: AdaptiveSettings, model: str, engines: str) -> str:
    """A hash of all that decides what the probes find. `engines` stands for their options."""
    # A prompt of the user's own changes which kinds are probed, even if it equals the default.
    parts = engines, bool(settings.prompt), *how_it_probes(options_for(settings, model))
    parts += _WHOLE_PROBES, DRAFT_THRESHOLDS
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Policy:
    """Gives a request its threshold, and may audit it. Make a new one when the ledger changes."""

    def __init__(self, settings: AdaptiveSettings, ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger
        self._chosen = {
            kind: self.calibration(kind, settings.max_changed)
            for kind, tally in ledger.kinds.items()
            if settings.max_changed is not None and not tally.is_lopsided
        }

    @property
    def is_shadow(self) -> bool:
        return self._settings.audit_share == 1

    def calibration(self, kind: AnswerKind, max_changed: float) -> Calibration:
        """What the audits so far would allow under this limit."""
        settings, tally, terms = self._settings, self._ledger.of(kind), None
        if self.allows_drafts(kind):
            terms = DraftTerms(not settings.draft_first, tally.served_drafts.fresh_audits)
        return calibrate(tally.recent, max_changed, terms, self._switch_of(kind) is not False)

    def allows_drafts(self, kind: AnswerKind) -> bool:
        """Whether the settings leave it to the audit, or ask for drafts themselves."""
        settings = self._settings
        if kind == "open" or not can_judge_drafts(settings):
            return False
        if settings.draft_first is None:
            return self._switch_of(kind) is not False
        return settings.draft_first

    def draft_threshold(self, options: LoopOptions) -> float | None:
        """Above which a request that allows a draft keeps it. None if it tries none."""
        if self._settings.max_changed is None:
            return options.draft_threshold
        return self._chosen.get(options.kind, Calibration()).draft_threshold

    def threshold(self, options: LoopOptions) -> float | None:
        """Where a request with the server's own `options` settles. None if it does not."""
        if not options.may_settle:
            return None
        if self._settings.max_changed is None:
            return options.threshold
        chosen = self._chosen.get(options.kind, Calibration()).threshold
        if chosen is not None and isinstance(self._settings, SettingsWithOwnThreshold):
            return max(chosen, options.threshold)
        return chosen

    def apply(self, options: LoopOptions, draw: float, now: float) -> LoopOptions:
        """The options for a request that has no rule of its own. `draw` is uniform in [0, 1)."""
        threshold, for_drafts = self.threshold(options), self.draft_threshold(options)
        if draw >= self.audit_share(options.kind):
            return _exiting_at(threshold, for_drafts, options)
        tries_draft = self._tries_draft(options.kind, draw)
        return replace(
            options,
            audit=AuditPlan(self._ledger.rule, threshold, self.is_shadow, now, for_drafts),
            may_settle=options.kind != "open",
            draft_threshold=DRAFT_THRESHOLDS[-1] if tries_draft else None,
        )

    def writes_at(self, options: LoopOptions, draw: float) -> float | None:
        """The threshold after whose cut an audit also writes the answer. None if it does not.

        A call or an object needs no such check, as its last probe is the reply.
        """
        tally = self._ledger.of("short")
        is_first = tally.requests < FIRST_AUDITS or tally.is_lopsided
        if not (options.audit and options.kind == "short" and (is_first or draw < _WRITTEN_SHARE)):
            return None
        return options.audit.threshold or self._likeliest_threshold or options.threshold

    @cached_property
    def _likeliest_threshold(self) -> float | None:
        limit = self._settings.max_changed
        return None if limit is None else self.calibration("short", limit).threshold

    def apply_to_steered(
        self, options: LoopOptions, audited: LoopOptions, thinks_more: bool
    ) -> LoopOptions | None:
        """The options for a request with a `reasoning_effort`, within the operator's limits.

        `audited` are the server's own options, which the audit has scored.
        """
        if self.is_shadow:
            return None
        threshold = self.threshold(options)
        if threshold is not None and thinks_more:
            threshold = max(threshold, options.threshold)
        if self._settings.max_changed is not None:
            options = replace(options, window=max(options.window, audited.window))
        return _exiting_at(threshold, self.draft_threshold(options), options)

    def audit_share(self, kind: AnswerKind) -> float:
        return 1 if self.is_warming_up(kind) else self._settings.audit_share

    def is_warming_up(self, kind: AnswerKind) -> bool:
        """Whether all requests of this kind are audited, for want of evidence."""
        settings, tally = self._settings, self._ledger.kinds.get(kind)
        if settings.max_changed is None or not settings.audit_share or kind == "open":
            return False
        if tally is None or tally.is_lopsided:
            return True
        is_conclusive = self._chosen.get(kind, Calibration()).is_conclusive
        return tally.requests < (FIRST_AUDITS if is_conclusive else _MOST_FIRST_AUDITS)

    def audits_left(self, kind: AnswerKind, max_changed: float) -> int:
        """Roughly how many more it takes to choose a threshold. Changed answers make it more."""
        tally = self._ledger.of(kind)
        could_exit = tally.cell(None, DRAFT_LEVELS - 1).could_exit
        needed = fewest_audits(max_changed) * (tally.requests + 1) / (could_exit + 1)
        return max(0, round(min(max(FIRST_AUDITS, needed), _MOST_FIRST_AUDITS)) - tally.requests)

    def _tries_draft(self, kind: AnswerKind, draw: float) -> bool:
        """Whether an audit does. A long warm-up must not go on trying drafts that have failed."""
        settings, why_not = self._settings, self._chosen.get(kind, Calibration()).why_no_drafts
        is_on_trial = self.is_shadow or settings.max_changed is not None or settings.draft_first
        has_failed = why_not not in (None, "too_few_audits")
        is_wanted = not has_failed or self._ledger.of(kind).requests < FIRST_AUDITS
        is_sampled = is_wanted or draw < settings.audit_share
        return bool(is_on_trial) and is_sampled and self.allows_drafts(kind)

    def _switch_of(self, kind: AnswerKind) -> bool | None:
        settings = self._settings
        return {"tool_call": settings.settle_tool_calls, "json": settings.settle_json}.get(kind)


def _exiting_at(
    threshold: float | None, draft_threshold: float | None, options: LoopOptions
) -> LoopOptions:
    options = replace(options, draft_threshold=draft_threshold)
    if threshold is None:
        return replace(options, may_settle=False)
    return replace(options, threshold=threshold)
