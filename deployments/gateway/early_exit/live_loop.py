"""A Gateway's side of early exit: the settings in force, and counts that it has yet to send."""

import asyncio
import itertools
import random
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cluster.messages import LoopOptions, LoopReport, Versioned, WrittenAnswer
from deployments.adaptive.audit.estimates import draft_counts, saved_with_no_exit
from deployments.adaptive.audit.first_audits import FirstAudits
from deployments.adaptive.audit.ledger import Ledger
from deployments.adaptive.audit.scoring import unscored
from deployments.adaptive.audit.served import Served
from deployments.adaptive.audit.served_model import ServedModel
from deployments.adaptive.config import AdaptiveSettings, with_overrides
from deployments.adaptive.reading.task import Task
from deployments.controller.early_exit.service import (
    MOST_LEDGERS,
    Entry,
    LoopStatus,
    Overrides,
    SharedLedger,
)
from deployments.gateway.early_exit.series import LoopSeries
from deployments.gateway.early_exit.tenant_policy import TenantPolicy
from deployments.gateway.tenants.config import MAX_TENANTS, NOBODY, Tenant

_MOST_NEW_ENTRIES = 4000
"""While the Controller is down, older ones than these are dropped."""
_NO_LEDGER = SharedLedger(Ledger(""))


@dataclass
class _Known:
    overrides: Overrides
    first_audits: FirstAudits
    policy: TenantPolicy | None = None
    """None if it is out of date."""


class LiveLoop:
    def __init__(self, start: AdaptiveSettings, model: ServedModel) -> None:
        self.series = LoopSeries()
        self.listed_tenants: Callable[[], Iterable[Tenant]] = tuple
        """Those of the tenants file. Any other is known from its first request."""
        self._model, self._own_id = model, uuid.uuid4().hex
        self._applied = Versioned(0, start)
        self._known: dict[str, _Known] = {}
        """By tenant, from the one that was heard of longest ago."""
        self._ledgers: dict[str, SharedLedger] = {}
        self._with_ledgers = frozenset[str]()
        """The tenants for which the Controller keeps one."""
        self._new_entries: deque[Entry] = deque(maxlen=_MOST_NEW_ENTRIES)
        self._served: defaultdict[str, Served] = defaultdict(Served)
        self._numbers = itertools.count(1)
        self._random = random.Random()  # vLLM may seed the module's own.
        self.series.show(self._applied)
        self._policy_of("")

    def options_for(
        self, body: Mapping[str, Any], task: Task, tenant: Tenant = NOBODY
    ) -> LoopOptions | None:
        """A request keeps these to its end, whatever changes meanwhile."""
        self._meet(tenant)
        policy, draw = self._policy_of(tenant.name), self._random.random()
        is_audited = self._may_have_ledger(tenant.name)
        options = policy.options_for(body, task, draw if is_audited else None, time.time())
        if not is_audited and policy.settings.enabled:
            self._served.setdefault(tenant.name, Served())  # Its entry asks for a ledger.
        elif is_audited and options and tenant.name not in self.series.tenants:
            self._show(tenant.name, policy)
        return options

    def options_for_an_adapter(
        self, body: Mapping[str, Any], task: Task, tenant: Tenant
    ) -> LoopOptions | None:
        """What takes the place of `options_for`, once a request turns out to have an adapter."""
        return self._policy_of(tenant.name).options_for_an_adapter(body, task)

    def settings_of(self, tenant: Tenant) -> AdaptiveSettings:
        self._meet(tenant)
        return self._policy_of(tenant.name).settings

    def first_audits(self, tenant: str = "") -> FirstAudits:
        self._policy_of(tenant)
        return self._known[tenant].first_audits

    def record(
        self, options: LoopOptions, report: LoopReport, index: int, tenant: str = ""
    ) -> None:
        """Take a finished choice's audit. A request's choices are too alike to count as several."""
        kind = report.kind or options.kind
        if index == 0 and (audit := report.audit or unscored(replace(options, kind=kind))):
            self._new_entries.append(Entry(next(self._numbers), tenant, audit))
            first_audits = self.first_audits(tenant)
            first_audits.ended[audit.kind] += audit.plan.rule == first_audits.rule
            self.series.of(tenant).record_audit(audit)

    def writing_its_answer(self, options: LoopOptions, tenant: str = "") -> LoopOptions:
        """`options`, marked if theirs is one of the audits that also write the answer."""
        threshold = self._policy_of(tenant).writes_at(options, self._random.random())
        if options.audit is None or threshold is None:
            return options
        return replace(options, audit=replace(options.audit, writes_at=threshold))

    def record_written(self, answer: WrittenAnswer, tenant: str = "") -> None:
        self._new_entries.append(Entry(next(self._numbers), tenant, answer))
        self.series.of(tenant).record_written(answer)

    def count(
        self,
        options: LoopOptions,
        report: LoopReport,
        tokens: int,
        max_tokens: int,
        tenant: str = "",
    ) -> None:
        """Take a choice that has ended in any way, after `tokens` were delivered."""
        if options.audit and options.audit.is_shadow:
            return
        policy = self._policy_of(tenant)
        served, series = self._served[tenant], self.series.of(tenant)
        effect = policy.estimates.effect_of(options, report, tokens, max_tokens)
        saved = effect.saved if effect else saved_with_no_exit(report)
        served.add(time.time(), report, tokens, effect, saved)
        series.record_effect(report, effect.changed if effect else 0, saved)
        if (drafts := draft_counts(options, report, effect)).tried:
            series.record_drafts(options.kind, drafts)
            served.drafts[options.kind] += drafts
            if policy.drafts_by_audit(options):
                served.drafts_by_audit[options.kind] += drafts

    async def loop_status(self, heard: Mapping[str, int] | None = None) -> LoopStatus:
        for tenant in self.listed_tenants():
            self._meet(tenant)
        while self._served:
            self._new_entries.append(Entry(next(self._numbers), *self._served.popitem()))
        last_heard, known = (heard or {}).get(self._own_id, 0), self._known.items()
        return LoopStatus(
            self._own_id,
            self._applied,
            self._model,
            {name: shared.revision for name, shared in self._ledgers.items()},
            [entry for entry in self._new_entries if entry.number > last_heard],
            {(name, kind) for name, each in known for kind in each.first_audits.running()},
            {name: each.overrides for name, each in known if name},
        )

    async def configure_loop(self, target: Versioned[AdaptiveSettings]) -> LoopStatus:
        if target.version >= self._applied.version:
            # A redeploy may name a method that only the new Gateways can import.
            target.config.check_method()
            self._applied = target
            self.series.show(target)
            for known in self._known.values():
                known.policy = None
            for tenant in list(self.series.tenants):
                self._policy_of(tenant)
                await asyncio.sleep(0)  # Streams go on while many thresholds are chosen.
        return await self.loop_status()

    async def use_ledger(self, shared: SharedLedger) -> None:
        tenant, taken = shared.tenant, shared.taken.get(self._own_id, 0)
        if shared.revision < self._ledgers.get(tenant, _NO_LEDGER).revision:
            return
        self._ledgers[tenant] = shared
        left = (each for each in self._new_entries if each.tenant != tenant or each.number > taken)
        self._new_entries = deque(left, maxlen=_MOST_NEW_ENTRIES)
        self._refresh(tenant)

    async def keep_ledgers(self, tenants: frozenset[str]) -> None:
        changed, self._with_ledgers = tenants ^ self._with_ledgers, tenants
        gone = self._ledgers.keys() - tenants - {""}
        self._ledgers = {name: each for name, each in self._ledgers.items() if name not in gone}
        if len(tenants) >= MOST_LEDGERS:
            self.series.keep_only(tenants)
        for tenant in changed | gone:
            self._refresh(tenant)

    def _may_have_ledger(self, tenant: str) -> bool:
        return not tenant or tenant in self._with_ledgers or len(self._with_ledgers) < MOST_LEDGERS

    def _meet(self, tenant: Tenant) -> _Known:
        """Note the tenant's own settings, which may have changed with the tenants file."""
        name, values = tenant.name, tenant.settings.adaptive_compute
        known = self._known.pop(name, None) or _Known(Overrides(0, values), FirstAudits(""))
        self._known[name] = known
        if not known.overrides.since or known.overrides.values != values:
            known.overrides = Overrides(time.time(), values)
            if known.policy:
                self._refresh(name)
        if len(self._known) > 2 * MAX_TENANTS:  # A trusted proxy may name any number.
            del self._known[next(each for each in self._known if each)]
        return known

    def _refresh(self, tenant: str) -> None:
        if tenant in self._known:
            self._known[tenant].policy = None
            self._policy_of(tenant)

    def _policy_of(self, tenant: str) -> TenantPolicy:
        known = self._known.get(tenant) or self._meet(Tenant(tenant))
        if known.policy is None:
            overrides = self._model.usable(known.overrides.values)
            settings = with_overrides(self._applied.config, overrides)
            ledger = self._ledgers.get(tenant, _NO_LEDGER).ledger
            policy = known.policy = TenantPolicy(settings, self._model, ledger)
            if known.first_audits.rule != policy.ledger.rule:
                known.first_audits = FirstAudits(policy.ledger.rule)
            if tenant in self.series.tenants or tenant in self._with_ledgers:
                self._show(tenant, policy)
        return known.policy

    def _show(self, tenant: str, policy: TenantPolicy) -> None:
        own_limit = self._known[tenant].overrides.values.get("max_changed")
        self.series.show_tenant(
            tenant,
            policy.settings.max_changed,
            own_limit,
            policy.thresholds,
            policy.draft_thresholds,
        )
