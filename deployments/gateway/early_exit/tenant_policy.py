"""The options that one tenant's requests get, under its settings and its own audits."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from cluster.messages import LoopOptions
from deployments.adaptive.audit.estimates import Estimates
from deployments.adaptive.audit.ledger import Ledger
from deployments.adaptive.audit.policy import Policy
from deployments.adaptive.audit.served_model import ServedModel
from deployments.adaptive.config import (
    AdaptiveSettings,
    options_for,
    resolve,
    values_under_load,
)
from deployments.adaptive.reading.task import Task
from deployments.adaptive.request_body import (
    allows_draft,
    asks_only_for_a_draft,
    says_how_long_to_think,
    sets_own_rule,
    steering_of,
)


class TenantPolicy:
    """Make a new one when the settings or the ledger change."""

    def __init__(self, settings: AdaptiveSettings, model: ServedModel, ledger: Ledger) -> None:
        self.settings, self._model = settings, model
        rule = model.rule(settings)
        self.ledger = ledger if ledger.rule == rule else Ledger(rule)
        self._policy = Policy(settings, self.ledger)
        self._audited = options_for(settings, model.name)
        self._under_load = values_under_load(settings, model.name)
        self.estimates = Estimates(self.ledger, self._audited)
        self.thresholds = model.thresholds(settings, self._policy)
        self.draft_thresholds = model.draft_thresholds(settings, self._policy)
        self.writes_at = self._policy.writes_at

    def options_for(
        self, body: Mapping[str, Any], task: Task, draw: float | None, now: float
    ) -> LoopOptions | None:
        """`draw` is uniform in [0, 1), or None if the request must not be audited."""
        options = self._under_the_policy(body, task, draw, now)
        if options and options.draft_threshold is not None and not allows_draft(body):
            return replace(options, draft_threshold=None)
        return options

    def options_for_an_adapter(self, body: Mapping[str, Any], task: Task) -> LoopOptions | None:
        """The audits, and the autopilot's cuts that rest on them, speak only for the base model."""
        options = self._with_no_audits.options_for(body, task, draw=None, now=0)
        return options and replace(options, under_load=None)

    @cached_property
    def _with_no_audits(self) -> "TenantPolicy":
        return TenantPolicy(self.settings, self._model, Ledger(self.ledger.rule))

    def drafts_by_audit(self, options: LoopOptions) -> bool:
        """Whether a request's draft is like those that the audit has turned on for now."""
        in_force = self.draft_thresholds.get(options.kind)
        return self.settings.draft_first is None and options.draft_threshold == in_force

    def _under_the_policy(
        self, body: Mapping[str, Any], task: Task, draw: float | None, now: float
    ) -> LoopOptions | None:
        settings, model, policy = self.settings, self._model, self._policy
        if (options := resolve(settings, body, model.name, model.has_markers, task)) is None:
            return None
        options = replace(options, probe_timeout_s=settings.probe_timeout_s)
        if asks_only_for_a_draft(body):
            settling = policy.apply_to_steered(options, self._audited, thinks_more=False)
            settling = settling or replace(options, may_settle=False)
            return replace(settling, draft_threshold=options.draft_threshold)
        if sets_own_rule(body):
            return options
        if steering := steering_of(body):
            return policy.apply_to_steered(options, self._audited, steering == "more")
        if draw is None and policy.is_shadow:
            return None
        # Under a limit, the autopilot cuts only short answers.
        is_cuttable = options.may_settle and (options.kind == "short" or not settings.max_changed)
        options = policy.apply(options, 1 if draw is None else draw, now)
        if policy.is_shadow or not is_cuttable or says_how_long_to_think(body):
            return options
        return replace(options, under_load=self._under_load)
