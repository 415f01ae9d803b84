"""The `audit` field of `/admin/adaptive-compute`."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from cluster.messages import Allowance, AnswerKind, ExitReason
from deployments.adaptive.audit.figures import (
    Json,
    Part,
    figures_of,
    of_drafts,
    of_written,
    sweeps_of,
)
from deployments.adaptive.audit.ledger import Ledger, Tally
from deployments.adaptive.audit.policy import Policy
from deployments.adaptive.audit.served import Exits, Served
from deployments.adaptive.audit.sums import Savings
from deployments.adaptive.audit.thresholds import THRESHOLDS, column_of_cap, level_of
from deployments.adaptive.config import SUGGESTED_LIMIT, AdaptiveSettings

_CAUTIOUS_SHARES = (0.5, 0.75)
"""Of the limit. The cautious choice has the lowest that the audits so far can show."""
_BAD_LUCK = 5
"""This many changed answers over the limit say little."""

Thresholds = Mapping[AnswerKind, float | None]


def report(
    ledger: Ledger,
    settings: AdaptiveSettings,
    thresholds: Thresholds,
    draft_thresholds: Thresholds,
    allowance: Allowance,
) -> Json:
    """The audit as `/admin` shows it. The thresholds are those in force for each kind."""
    policy, parts = Policy(settings, ledger), parts_of(ledger, thresholds, draft_thresholds)
    limit = settings.max_changed or SUGGESTED_LIMIT
    served = ledger.served
    if policy.is_shadow:
        served = Served()
        served.reasons.update(_previews(list(parts.values())))
        served.reasons["load"] = _load_preview(parts["short"], allowance)

    def of_one(kind: AnswerKind) -> Json:
        tally, why_off = ledger.of(kind), _why_no_drafts(ledger.of(kind), policy, settings, kind)
        cautious = (_choice(tally, policy, kind, round(s * limit, 6)) for s in _CAUTIOUS_SHARES)
        return {
            **figures_of(parts[kind]),
            "threshold": thresholds[kind],
            "recent": _lately(parts[kind]),
            "best": _choice(tally, policy, kind, limit),
            "cautious": next(filter(None, cautious), None),
            **sweeps_of(tally),
            **of_written(tally),
            **of_drafts(tally, ledger.served.drafts.get(kind), draft_thresholds[kind], why_off),
            "warming_up": _warming_up(tally, policy, kind, limit),
        }

    return {
        **figures_of(*parts.values()),
        **_net_of_audits(parts, 0 if policy.is_shadow else settings.audit_share),
        "open_ended": ledger.of("open").requests,
        "is_preview": policy.is_shadow,
        "reasons": {each: of_exits(served, each) for each in reasons_in([ledger])},
        **_concerns(ledger.served_lately, settings.max_changed, allowance.max_changed),
        "served": of_served(ledger.served),
        "kinds": {kind: of_one(kind) for kind in thresholds},
    }


def parts_of(
    ledger: Ledger, thresholds: Thresholds, draft_thresholds: Thresholds
) -> dict[AnswerKind, Part]:
    kinds: tuple[AnswerKind, ...] = (*thresholds, "open")
    return {k: Part.at(ledger.of(k), thresholds.get(k), draft_thresholds.get(k)) for k in kinds}


def reasons_in(ledgers: Iterable[Ledger]) -> list[ExitReason]:
    """All reasons for an exit, but `draft` only once one has been tried."""
    has_drafts = any(
        "draft" in each.served.reasons
        or each.served.drafts
        or any(tally.drafts for tally in each.kinds.values())
        for each in ledgers
    )
    return [reason for reason in get_args(ExitReason) if has_drafts or reason != "draft"]


def _net_of_audits(parts: Mapping[AnswerKind, Part], audit_share: float) -> Json:
    """The compute saved on all traffic, of which `audit_share` is probed and thinks in full."""
    savings = sum((tally.compute_saved(*levels) for tally, *levels in parts.values()), Savings())
    # While short answers may exit, an open-ended request is asked for its kind, audited or not.
    short = parts["short"]
    asked_share = audit_share if short.level is None and short.draft is None else 1
    cost = sum(
        (asked_share if kind == "open" else audit_share) * part.tally.overhead
        for kind, part in parts.items()
    )

    def net(share: float) -> float:
        return (1 - audit_share) * share - cost / max(1, savings.tokens)

    interval = savings.interval and tuple(map(net, savings.interval))
    return {"compute_saved": net(savings.share), "compute_saved_95": interval}


def _lately(part: Part) -> Json:
    recent = part.tally.recent.with_drafts(part.draft)
    rows = recent.rows[recent.rows["is_compared"] & recent.rows["could_exit"]]
    changed = 0
    if part.level is not None:
        changed = recent.corrected("changed", rows)[:, part.level].sum()
    elif part.draft is not None:
        changed = (rows["draft_kept"][:, part.draft] & rows["draft_changed"]).sum()
    return {"audited": len(rows), "changed": round(float(changed))}


def _choice(tally: Tally, policy: Policy, kind: AnswerKind, limit: float) -> Json | None:
    """What `max_changed=limit` would choose now. None if that would save nothing."""
    if tally.is_lopsided:
        return None
    threshold, for_drafts, *_ = policy.calibration(kind, limit)
    figures = figures_of(Part.at(tally, threshold, for_drafts))
    drafts = {} if for_drafts is None else {"draft_threshold": for_drafts}
    chosen = {"max_changed": limit, "threshold": threshold, **drafts, **figures}
    return chosen if figures["compute_saved"] > 0 else None


def _why_no_drafts(
    tally: Tally, policy: Policy, settings: AdaptiveSettings, kind: AnswerKind
) -> str | None:
    """With no limit, what would keep them off under the suggested one comes first."""
    if not policy.allows_drafts(kind):
        return "settings"
    if not (tally.drafts or settings.max_changed):
        return "no_limit"
    if tally.is_lopsided:
        return "too_few_audits"
    why = policy.calibration(kind, settings.max_changed or SUGGESTED_LIMIT).why_no_drafts
    return why or "no_limit"


def _warming_up(tally: Tally, policy: Policy, kind: AnswerKind, limit: float) -> Json | None:
    left = policy.audits_left(kind, limit)
    needs_more = left or tally.is_lopsided
    if not (needs_more if policy.is_shadow else policy.is_warming_up(kind)):
        return None
    seconds_each = (tally.last_at - tally.first_at) / max(1, tally.requests - 1)
    return {
        "audits_left": left,
        "seconds_left": round(left * seconds_each) if left and seconds_each else None,
        "first_audits_running": tally.is_lopsided,
    }


def _previews(parts: list[Part]) -> dict[ExitReason, Exits]:
    reasons = {
        reason: sum((tally.cutoffs(reason, *levels) for tally, *levels in parts), Exits())
        for reason in get_args(ExitReason)
    }
    for tally, *levels in parts:
        cell = tally.cell(*levels)
        reasons["settled"] += Exits(round(cell.exits), 0, tally.changed_at_probes(*levels))
        reasons["draft"] += Exits(round(cell.kept), 0, cell.drafts_changed)
    return reasons


def _load_preview(short: Part, allowance: Allowance) -> Exits:
    """The exits that the autopilot's deepest cut would add, if requests queued all the time."""
    tally, usual, draft = short
    recent = tally.recent.with_drafts(draft)
    level = level_of(min([1 if usual is None else THRESHOLDS[usual], *allowance.confidences]))
    column = level if allowance.lowest_cap is None else column_of_cap(allowance.lowest_cap)
    if column is None or not len(recent.rows):
        return Exits()
    is_cut = recent.stops_first(column, usual)
    if level is not None:
        is_cut = is_cut | recent.stops_first(level, usual)
    changed = recent.under_both("changed", column, level)[is_cut].sum()
    scale = tally.exits.max() / max(1, tally.recent.rows["exits"].sum(0).max())
    return Exits(round(scale * is_cut.sum()), 0, float(scale * changed))


def of_exits(served: Served, reason: ExitReason) -> Json:
    changed = served.changed_by(reason)
    return {
        "exits": served.reasons.get(reason, Exits()).exits,
        "changed": changed and round(changed, 2),
    }


def _concerns(lately: Served, limit: float | None, limit_under_load: float | None) -> Json:
    """The reasons that have lately passed the limit together, and those that might, unseen."""
    changed = {reason: lately.changed_by(reason) for reason in lately.reasons}
    usual = [reason for reason, count in changed.items() if count and reason != "load"]
    with_load = [*usual, "load"] if changed.get("load") else []

    def passes(count: float, share: float | None) -> bool:
        return share is not None and count > share * lately.could_exit + _BAD_LUCK

    def total(reasons: list[Any]) -> float:
        return sum(changed[reason] or 0 for reason in reasons)

    over = usual if passes(total(usual), limit) else []
    unknown = (reason for reason, count in changed.items() if count is None)
    return {
        "over_the_limit": with_load if passes(total(with_load), limit_under_load) else over,
        "unchecked": [reason for reason in unknown if passes(lately.reasons[reason].exits, limit)],
    }


def of_served(served: Served) -> Json:
    exits, with_loop_off = sum(served.reasons.values(), Exits()), served.tokens + served.saved
    is_known = exits.mean is not None or not exits.exits
    compute = served.saved - served.prefill
    return {
        "since": served.since,
        "requests": served.requests,
        "exits": exits.exits,
        "unestimated_exits": exits.unknown,
        "tokens": served.tokens,
        "tokens_avoided": round(served.saved) if is_known else None,
        "tokens_saved": served.saved / max(1, with_loop_off) if is_known else None,
        "prefill_tokens": served.prefill,
        "compute_avoided": round(compute) if is_known else None,
        "compute_saved": compute / max(1, with_loop_off) if is_known else None,
    }
