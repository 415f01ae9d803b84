"""The scheduler as a live resource. Its defaults and its limits come from the engines."""

from typing import Any

from pydantic import BaseModel

from cluster.config import ENGINE, PREFILL_ENGINE
from cluster.messages import KeptConfig, ResourceAddress, Versioned
from cluster.services import EngineService
from cluster.transport.fleet import Fleet
from cluster.transport.rpc import Peer
from deployments.controller.desired import DesiredConfig, Values
from deployments.controller.fanout import FanoutContext, ResourceFanout
from scheduler_plugin.config import Limits, LiveConfig, SchedulerReconfigure, SchedulerStatus

_LIMITED = "max_num_seqs", "max_num_batched_tokens"


class DesiredScheduler(DesiredConfig[LiveConfig, SchedulerStatus]):
    """The operator changes `bounds`. The autopilot may put lower values in force."""

    limits: Limits

    @property
    def lowered_to(self) -> tuple[int | None, int | None]:
        """`max_num_seqs` and the token budget, each if it is below its bound."""
        seqs, budget = map(self.state.lowered.get, _LIMITED)
        return seqs, budget

    def lower(self, seqs: int | None, budget: int | None) -> None:
        """Put the autopilot's limits in force. None stands for the operator's value."""
        self._update(lowered=dict(zip(_LIMITED, (seqs, budget), strict=True)))
        self._put_in_force()

    def learn_from(self, replica: SchedulerStatus) -> LiveConfig:
        self.limits = replica.limits
        return replica.boot

    def check(self, config: LiveConfig) -> None:
        self.limits.check(config)

    def values_in(self, change: BaseModel) -> Values:
        """No scheduler setting can be unset, so a null leaves its setting as it is."""
        return change.model_dump(exclude_none=True)

    def in_force(self, bounds: LiveConfig) -> LiveConfig:
        """The autopilot's limits stay, or a change of policy would let a flood into the batch."""
        return self.limits.lowered(bounds, *self.lowered_to)


class SchedulerFanout(ResourceFanout[EngineService, LiveConfig, SchedulerStatus]):
    name = "scheduler"
    change_body = SchedulerReconfigure
    deployment = ENGINE

    desired: DesiredScheduler
    stored: DesiredScheduler | None

    def __init__(
        self, desired: DesiredScheduler, engines: Fleet[EngineService], context: FanoutContext
    ) -> None:
        super().__init__(desired, engines, context)
        self._engine_config = self._kept("engine-config") if self._sleeps else None

    def kept_config(self, config_hash: str) -> KeptConfig | None:
        kept, token = self._engine_config, self._context.hf_token
        if kept and kept.value and self._is_latest(config_hash):
            return KeptConfig(kept.value, token.get_secret_value() if token else None)
        return None

    async def load_other_records(self) -> None:
        if self._engine_config:
            await self._engine_config.load()

    async def save_other_records(self) -> None:
        """An engine serves only once this has run, so no model sleeps without a stored config."""
        if (kept := self._engine_config) and kept.value is None:
            for member, peer in self._fleet.linked.values():
                if self._is_latest(member.config_hash):
                    return await kept.save(await peer.call(EngineService.config_to_keep))
        return None

    async def ask_status(self, peer: Peer[EngineService]) -> SchedulerStatus:
        return await peer.call(EngineService.read_status)

    async def ask_last_status(self, peer: Peer[EngineService]) -> SchedulerStatus:
        return await peer.call(EngineService.last_status)

    async def send(
        self, peer: Peer[EngineService], target: Versioned[LiveConfig]
    ) -> SchedulerStatus:
        return await peer.call(EngineService.reconfigure, target.config, target.version)

    def applied_in(self, status: SchedulerStatus) -> Versioned[LiveConfig]:
        return Versioned(status.version, status.config)

    def extra_reply_fields(self) -> dict[str, Any]:
        bounds, ceiling = self.desired.bounds, self.desired.limits.ceiling
        return {"bounds": bounds.model_dump(), "ceiling": ceiling.model_dump()}

    def extra_row_fields(self, status: SchedulerStatus | None) -> dict[str, Any]:
        names = ("running", "waiting", "steps", "applied_at_step")
        return {name: getattr(status, name, None) for name in names}


class PrefillSchedulerFanout(SchedulerFanout):
    """The prefill ranks have values, versions and ceilings of their own."""

    deployment = PREFILL_ENGINE

    @property
    def address(self) -> ResourceAddress:
        return super().address._replace(role="prefill")

    @property
    def label(self) -> str:
        return "prefill-scheduler"

    async def meet_replicas(self) -> None:
        """Leave that to `converge`: the service goes on without them, so nothing may wait."""
