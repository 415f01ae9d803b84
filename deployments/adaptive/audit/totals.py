"""The `audit` field of a server that has tenants: their reports, added up.

Each tenant counts at its own thresholds. No threshold is ever chosen from these sums.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cluster.messages import AnswerKind
from deployments.adaptive.audit.figures import (
    Json,
    Part,
    figures_of,
    of_drafts,
    of_written,
    sweeps_of,
)
from deployments.adaptive.audit.ledger import Ledger, Tally
from deployments.adaptive.audit.report import Thresholds, of_exits, of_served, parts_of, reasons_in
from deployments.adaptive.audit.served import Served
from deployments.adaptive.config import AdaptiveSettings


class TenantAudit(NamedTuple):
    ledger: Ledger
    settings: AdaptiveSettings
    thresholds: Thresholds
    draft_thresholds: Thresholds
    report: Json


def totals(audits: Sequence[TenantAudit]) -> Json:
    """`audits` start with the server's own, which stands in while no tenant has any counts."""
    used = [each for each in audits if each.ledger.kinds or each.ledger.served.requests]
    if not used:
        return audits[0].report
    reports, kinds = [each.report for each in used], list(used[0].thresholds)
    served = Served()
    for each in used:
        served += each.ledger.served
    is_preview = all(each["is_preview"] for each in reports)
    parts = [_at_its_level(each, kind) for each in used for kind in (*kinds, "open")]
    figures = figures_of(*parts)
    return {
        **figures,
        **_net_of_audits(used, figures),
        "open_ended": sum(each["open_ended"] for each in reports),
        "is_preview": is_preview,
        "reasons": {
            reason: _summed(
                [each["reasons"][reason] for each in reports if reason in each["reasons"]]
            )
            if is_preview
            else of_exits(served, reason)
            for reason in reasons_in(each.ledger for each in used)
        },
        **{
            concern: sorted({reason for each in reports for reason in each[concern]})
            for concern in ("over_the_limit", "unchecked")
        },
        "served": of_served(served),
        "kinds": {kind: _of_one_kind(used, served, kind) for kind in kinds},
    }


def _at_its_level(audit: TenantAudit, kind: AnswerKind) -> Part:
    return parts_of(audit.ledger, audit.thresholds, audit.draft_thresholds)[kind]


def _net_of_audits(audits: Sequence[TenantAudit], gross: Json) -> Json:
    """Each tenant's net saving, weighted by its audited tokens."""
    net = unaudited = all_tokens = 0.0
    for each in audits:
        tokens = sum(tally.compute_saved(None).tokens for tally in each.ledger.kinds.values())
        all_tokens += tokens
        net += tokens * each.report["compute_saved"]
        unaudited += tokens * (1 if each.report["is_preview"] else 1 - each.settings.audit_share)
    net, unaudited = net / max(1, all_tokens), unaudited / max(1, all_tokens)
    ends = gross["compute_saved_95"]
    interval = ends and tuple(net + unaudited * (end - gross["compute_saved"]) for end in ends)
    return {"compute_saved": net, "compute_saved_95": interval}


def _summed(rows: Sequence[Json]) -> Json:
    """A sum is unknown if any of its parts is."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {name: None if None in each else sum(each) for name, each in columns.items()}


def _of_one_kind(audits: Sequence[TenantAudit], served: Served, kind: AnswerKind) -> Json:
    parts = [_at_its_level(each, kind) for each in audits]
    total = Tally.total(part.tally for part in parts)
    for_drafts = _loosest([each.draft_thresholds[kind] for each in audits])
    return {
        **figures_of(*parts),
        "threshold": _loosest([each.thresholds[kind] for each in audits]),
        "recent": _summed([each.report["kinds"][kind]["recent"] for each in audits]),
        **dict.fromkeys(("best", "cautious", "warming_up")),
        **sweeps_of(total),
        **of_written(total),
        **of_drafts(total, served.drafts.get(kind), for_drafts, why_off=None),
    }


def _loosest(thresholds: Sequence[float | None]) -> float | None:
    return min((each for each in thresholds if each is not None), default=None)
