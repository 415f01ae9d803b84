"""What the loop's settings need to know about the model, which no live change alters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cluster.messages import AnswerKind, LoopOptions
from deployments.adaptive.audit.policy import Policy, rule_of
from deployments.adaptive.config import AdaptiveSettings, options_for
from deployments.adaptive.reading.task import Task

_PROBED_KINDS: tuple[AnswerKind, ...] = ("short", "tool_call", "json")


@dataclass(frozen=True)
class ServedModel:
    name: str
    """With its architecture, which finds the preset of a fine-tune whose name may not."""
    has_markers: bool
    config_hash: str
    conflict: str
    """Why the engines' options rule the loop out. Empty if they do not."""

    def usable(self, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
        """A tenant's own settings, without any that the engines rule out."""
        if not (self.conflict and overrides.get("enabled")):
            return overrides
        return {name: value for name, value in overrides.items() if name != "enabled"}

    def rule(self, settings: AdaptiveSettings) -> str:
        return rule_of(settings, self.name, self.config_hash)

    def thresholds(
        self, settings: AdaptiveSettings, policy: Policy
    ) -> dict[AnswerKind, float | None]:
        """The threshold in force for each kind of answer. None where nothing settles."""
        return self._by_kind(settings, policy.threshold)

    def draft_thresholds(
        self, settings: AdaptiveSettings, policy: Policy
    ) -> dict[AnswerKind, float | None]:
        """The same for drafts. None where none is tried."""
        return self._by_kind(settings, policy.draft_threshold)

    def _by_kind(
        self, settings: AdaptiveSettings, threshold_of: Callable[[LoopOptions], float | None]
    ) -> dict[AnswerKind, float | None]:
        each_kinds = (
            (kind, options_for(settings, self.name, self.has_markers, Task(kind)))
            for kind in _PROBED_KINDS
        )
        return {
            kind: threshold_of(options) if options.kind == kind else None
            for kind, options in each_kinds
        }
