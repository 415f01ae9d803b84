"""The fields of `/admin/adaptive-compute` that come from the ledgers."""

import asyncio
from collections.abc import Iterator

from deployments.adaptive.audit.figures import Json
from deployments.adaptive.audit.policy import Policy
from deployments.adaptive.audit.report import report
from deployments.adaptive.audit.served_model import ServedModel
from deployments.adaptive.audit.totals import TenantAudit, totals
from deployments.adaptive.config import AdaptiveSettings
from deployments.controller.autopilot.config import AutopilotSettings
from deployments.controller.early_exit.ledgers import Ledgers, TenantLedger
from deployments.controller.early_exit.service import MOST_LEDGERS

_NO_LEDGER = (
    f"Not audited, as {MOST_LEDGERS} other tenants are. So under max_changed, no request settles."
)


def audit_of(
    account: TenantLedger, model: ServedModel, autopilot: AutopilotSettings
) -> TenantAudit:
    settings, ledger = account.settings, account.shared.ledger
    policy = Policy(settings, ledger)
    thresholds = model.thresholds(settings, policy), model.draft_thresholds(settings, policy)
    shown = report(ledger, settings, *thresholds, account.allowance(autopilot))
    return TenantAudit(ledger, settings, *thresholds, shown)


async def by_tenant(
    ledgers: Ledgers, server: AdaptiveSettings, model: ServedModel, autopilot: AutopilotSettings
) -> Json:
    """`tenants`, and their totals as `audit`."""
    tenants, audits = {}, [audit_of(ledgers.of("", server, model), model, autopilot)]
    empty: dict[str, TenantAudit] = {}
    for name in ledgers.names:
        await asyncio.sleep(0)  # A hundred reports must not hold up the autopilot.
        account = ledgers.of(name, server, model)
        overrides, has_ledger = account.shared.overrides, name in ledgers.accounts
        differences = {key: new for key, new in account.settings if new != getattr(server, key)}
        notes = list(_notes(account, model, is_left_out=ledgers.is_full and not has_ledger))
        if _NO_LEDGER in notes:  # It is not warming up, nor previewing anything.
            account.settings = account.settings.model_copy(update={"audit_share": 0})
        if has_ledger:
            audits.append(audit := audit_of(account, model, autopilot))
        elif (key := repr(overrides)) in empty:
            audit = empty[key]
        else:
            audit = empty[key] = audit_of(account, model, autopilot)
        tenants[name] = {
            "config": differences | dict(model.usable(overrides)),
            "notes": notes,
            "audit": audit.report,
        }
    return {"audit": totals(audits), "tenants": tenants}


def _notes(account: TenantLedger, model: ServedModel, is_left_out: bool) -> Iterator[str]:
    if model.usable(account.shared.overrides) != account.shared.overrides:
        yield f"The tenant's enabled=true is ignored. {model.conflict}"
    if is_left_out and account.settings.audit_share:
        yield _NO_LEDGER
