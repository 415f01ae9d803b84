"""What a draft would have cost at each threshold, and what a request gets if it is tried first."""

from typing import Literal, NamedTuple

from cluster.messages import AnswerKind, Audit, Draft, DraftAudit
from deployments.adaptive.audit.thresholds import LOOSEST, draft_level_of, level_of
from deployments.adaptive.drafts import DRAFT_THRESHOLDS, is_kept, tokens_until_verdict


class Outcome(NamedTuple):
    """What an audited request would have got, and cost, had it not been audited."""

    reason: Literal["draft", "settled"] | None
    spent: int
    computed: int
    is_changed: bool
    """If the full run has no answer to compare: whether the exit's answer is in doubt."""
    could_exit: bool
    """Whether it counts towards `max_changed`."""


class DraftCost(NamedTuple):
    """The fields of a `DraftAudit`, at one threshold."""

    is_written: bool
    is_kept: bool
    spent: int
    computed: int


def outcome_of(audit: Audit, threshold: float | None, draft_threshold: float | None) -> Outcome:
    """A kept draft comes before any probe. One that is thrown away adds its cost to the rest."""
    level, draft_level = level_of(threshold), draft_level_of(draft_threshold)
    usual = Outcome(None, audit.tokens, audit.tokens, False, audit.exits[LOOSEST])
    if level is not None:
        changed = audit.changed or audit.doubtful
        usual = usual._replace(
            reason="settled" if audit.exits[level] else None,
            spent=audit.spent[level],
            computed=audit.computed[level],
            is_changed=bool(changed and changed[level]),
        )
    if (draft := audit.draft) is None or draft_level is None:
        return usual
    spent, computed = draft.spent[draft_level], draft.computed[draft_level]
    if draft.kept[draft_level]:
        return Outcome("draft", spent, computed, draft.is_changed, True)
    return usual._replace(
        spent=usual.spent + spent,
        computed=usual.computed + computed,
        could_exit=usual.could_exit or draft.kept[-1],
    )


def draft_audit_of(
    draft: Draft, kind: AnswerKind, is_changed: bool, question_tokens: int = 0
) -> DraftAudit:
    """Score a draft that was followed down to the loosest threshold.

    `question_tokens` were computed to learn the request's kind. The thinking is charged them
    already, so they count here only where the draft takes its place.
    """
    costs = (cost_at(draft, kind, each, question_tokens) for each in DRAFT_THRESHOLDS)
    written, kept, spent, computed = zip(*costs, strict=True)
    return DraftAudit(written, kept, spent, computed, is_changed)


def cost_at(
    draft: Draft, kind: AnswerKind, threshold: float, question_tokens: int = 0
) -> DraftCost:
    tokens = tokens_until_verdict(draft.confidences, threshold)
    if is_kept(draft, threshold):
        spent = draft.lead + draft.dropped + tokens
        return DraftCost(True, True, spent, spent + draft.prefill + question_tokens)
    if was_written(draft, kind, threshold):
        # Stopped sooner, it would run on for about as long as the thinking did before it.
        ran_on = min(len(draft.confidences) - tokens, draft.dropped)
        spent = draft.dropped + tokens + ran_on + draft.overrun
        return DraftCost(True, False, spent, spent + draft.prefill + draft.restart)
    # The thinking goes on beside a guess, so nothing is dropped or begun again.
    return DraftCost(False, False, tokens, tokens + draft.prefill)


def was_written(draft: Draft, kind: AnswerKind, threshold: float) -> bool:
    """Whether the draft is begun. That of a short answer waits for a guess above `threshold`."""
    if kind != "short":
        return True
    return bool(draft.lead and draft.confidences) and draft.confidences[-1] > threshold


def tokens_wasted(draft: Draft | None) -> int:
    """The tokens that were generated for a draft that was not kept."""
    return len(draft.confidences) + draft.dropped + draft.overrun if draft else 0


def compute_wasted(draft: Draft | None) -> int:
    """The same, with its prefill and the restart of the thinking."""
    return tokens_wasted(draft) + draft.prefill + draft.restart if draft else 0
