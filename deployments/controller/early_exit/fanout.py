"""Early exit as a live resource: its settings, and the ledgers of all Gateways' audits."""

import time
from collections.abc import Container
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from cluster.config import GATEWAY
from cluster.messages import AdminReply, Allowance, Versioned
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Peer
from deployments.adaptive.audit.served_model import ServedModel
from deployments.adaptive.config import USUAL_AUDIT_SHARE, AdaptiveChange, AdaptiveSettings
from deployments.adaptive.methods import METHODS
from deployments.controller.autopilot.config import AutopilotSettings
from deployments.controller.desired import DesiredConfig, Values
from deployments.controller.early_exit import reports
from deployments.controller.early_exit.ledgers import Ledgers, TenantLedger
from deployments.controller.early_exit.service import MOST_LEDGERS, LoopService, LoopStatus
from deployments.controller.fanout import FanoutContext, ResourceFanout
from scheduler_plugin.config import ReconfigureError

_AUDIT, _PLACES = "audit", "audited-tenants"
_LEDGERS_A_ROUND, _BYTES_A_ROUND = 16, 4 * 2**20
"""How much is stored, and sent to each Gateway. The other ledgers wait for their turn."""


class DesiredEarlyExit(DesiredConfig[AdaptiveSettings, LoopStatus]):
    model: ServedModel

    def learn_from(self, replica: LoopStatus) -> AdaptiveSettings:
        self.model = replica.model
        return AdaptiveSettings()

    def check(self, config: AdaptiveSettings) -> None:
        if config.method not in (known := dict.fromkeys([*METHODS, self._start["method"]])):
            reason = f"is not one of {', '.join(known)}. Your own method must be named at the start"
            raise ReconfigureError("method", config.method, reason)
        if config.enabled and self.model.conflict:
            reason = f"is refused. {self.model.conflict.removesuffix('.')}"
            raise ReconfigureError("enabled", "true", reason)

    def fit_to(self, replica: LoopStatus) -> None:
        """A live `max_changed` keeps its audits, even if a redeploy drops their starting share."""
        had_audits = self.state.config.get("audit_share")
        super().fit_to(replica)
        if had_audits and self.state.live.get("max_changed") and not self.bounds.audit_share:
            self._update(live=self.state.live | {"audit_share": USUAL_AUDIT_SHARE})
            self._put_in_force()

    def values_in(self, change: BaseModel) -> Values:
        """As at the start, `max_changed` brings audits with it unless their share is given."""
        values = super().values_in(change)
        needs_audits = values.get("max_changed") is not None and not self.bounds.audit_share
        return {"audit_share": USUAL_AUDIT_SHARE} | values if needs_audits else values


class EarlyExitFanout(ResourceFanout[LoopService, AdaptiveSettings, LoopStatus]):
    name = "adaptive-compute"
    change_body = AdaptiveChange
    deployment = GATEWAY

    desired: DesiredEarlyExit

    def __init__(
        self, desired: DesiredEarlyExit, gateways: Fleet[LoopService], context: FanoutContext
    ) -> None:
        super().__init__(desired, gateways, context)
        self._ledgers = Ledgers()
        self._places: dict[str, int] = {}
        """The number of each tenant's record in the store. A new tenant reuses an old one."""
        self._autopilot = AutopilotSettings()

    async def ask_status(self, peer: Peer[LoopService]) -> LoopStatus:
        return await peer.call(LoopService.loop_status, self._ledgers.heard)

    async def send(
        self, peer: Peer[LoopService], target: Versioned[AdaptiveSettings]
    ) -> LoopStatus:
        return await peer.call(LoopService.configure_loop, target)

    def applied_in(self, status: LoopStatus) -> Versioned[AdaptiveSettings]:
        return status.applied

    def config_hash_of(self, member: Member, status: LoopStatus) -> str:
        """A Gateway with several models outlives a change of one."""
        return status.model.config_hash

    async def load_other_records(self) -> None:
        self._places = await self._load_object(_PLACES) or {}
        for tenant in ("", *self._places):
            shared = await self._load_object(self._record_of(tenant))
            if shared and shared.tenant == tenant:
                self._ledgers.accounts[tenant] = TenantLedger(shared)

    async def save_other_records(self) -> None:
        """A Gateway forgets its entries when it gets a ledger that has them, so that is stored."""
        self._update_ledgers()
        await self._save_places()
        accounts, sent, size = self._ledgers.accounts, 0, 0
        gateways = [
            (peer, self._statuses[gateway])
            for gateway, (_, peer) in self._fleet.linked.items()
            if gateway in self._statuses
        ]
        tenants = frozenset(accounts) - {""}
        for peer, status in gateways:
            if tenants or status.tenants:
                peer.tell(LoopService.keep_ledgers, tenants)
        for tenant, account in list(accounts.items()):
            shared = account.shared
            revision = shared.revision
            behind = [peer for peer, each in gateways if each.revisions.get(tenant, 0) < revision]
            if revision != account.stored_revision:
                await self._save_object(self._record_of(tenant), shared)
                account.stored_revision = revision
            elif not behind:
                continue
            for peer in behind:
                peer.tell(LoopService.use_ledger, shared)
            accounts[tenant] = accounts.pop(tenant)  # To the back of the line.
            sent, size = sent + 1, size + shared.ledger.size
            if sent >= _LEDGERS_A_ROUND or size >= _BYTES_A_ROUND:
                break

    def allowance(self, autopilot: AutopilotSettings, tenant: str = "") -> Allowance:
        """How far the autopilot may cut. The report for shadow mode previews the latest answer."""
        if self.stored is None:
            return Allowance()
        self._autopilot, ledgers = autopilot, self._ledgers
        found = self._account_of(tenant).allowance(autopilot)
        return replace(found, is_by_tenant=bool(ledgers.tenants))

    async def read(self) -> AdminReply:
        return await self._with_tenants(await super().read())

    async def change(
        self, change: BaseModel | None, if_version: Container[int] | None
    ) -> AdminReply:
        return await self._with_tenants(await super().change(change, if_version))

    def extra_reply_fields(self) -> dict[str, Any]:
        model = self.desired.model
        audit = reports.audit_of(self._account_of(""), model, self._autopilot)
        return {"model_thinks": model.has_markers, "audit": audit.report}

    async def _with_tenants(self, reply: AdminReply) -> AdminReply:
        if reply.status >= 400 or not self._ledgers.names:
            return reply
        settings, model = self.desired.current.config, self.desired.model
        fields = await reports.by_tenant(self._ledgers, settings, model, self._autopilot)
        return AdminReply(reply.status, reply.body | fields)

    def _account_of(self, tenant: str) -> TenantLedger:
        return self._ledgers.of(tenant, self.desired.current.config, self.desired.model)

    def _update_ledgers(self) -> None:
        settings, model = self.desired.current.config, self.desired.model
        if dropped := self._ledgers.update(self._statuses.values(), settings, model, time.time()):
            counts = "the audit's counts" if "" in dropped else "tenants' audit counts"
            self.desired.note_dropped(
                f"Dropped {counts}: the probes or the engines' options changed."
            )
        linked = (each for id_, each in self._statuses.items() if id_ in self._fleet.linked)
        self._ledgers.note_first_audits(linked)

    async def _save_places(self) -> None:
        tenants = self._ledgers.accounts.keys() - {""}
        if tenants != self._places.keys():
            places = {name: place for name, place in self._places.items() if name in tenants}
            free = set(range(MOST_LEDGERS)) - set(places.values())
            places |= zip(tenants - places.keys(), free, strict=False)
            await self._save_object(_PLACES, places)
            self._places = places

    def _record_of(self, tenant: str) -> str:
        return f"{_AUDIT}-{self._places[tenant]}" if tenant else _AUDIT
