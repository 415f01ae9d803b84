"""What the Controller says to the Engines and to AdaptiveCompute about the autopilot.

The ranks are this resource's replicas. They time the requests, and export its series.
"""

from collections.abc import Mapping
from typing import Protocol

from cluster.messages import Chains, Cut, Versioned
from deployments.controller.autopilot.config import AutopilotSettings
from deployments.controller.autopilot.observations import Observation
from deployments.controller.autopilot.pilot import PilotState
from deployments.controller.autopilot.prefill_load import PrefillReport

LEASE_S = 30
"""A cut ends when the Controller has not repeated it for this long. A restart takes less."""

Applied = Versioned[AutopilotSettings]


class PilotedService(Protocol):
    """A rank, over a link from the Controller."""

    async def pilot_settings(self) -> Applied: ...

    async def configure_pilot(self, target: Versioned[AutopilotSettings]) -> Applied:
        """Apply `target`, unless its version is below the rank's own."""

    async def observe(self) -> Observation:
        """Waits for the end of the step that is running."""

    async def show_pilot_state(self, state: PilotState) -> None:
        """Export `state` in the rank's series, for `LEASE_S`."""


class PrefillService(Protocol):
    """A prefill rank, over a link from the Controller."""

    async def observe_prefills(self) -> PrefillReport: ...


class CutService(Protocol):
    """An AdaptiveCompute replica, over a link from the Controller."""

    async def cuttable_chains(self) -> dict[str, Chains]:
        """By tenant."""

    async def apply_cuts(self, cuts: Mapping[str, Cut]) -> None:
        """By tenant. They apply to running requests too, for `LEASE_S`."""
