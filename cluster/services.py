"""What each deployment answers when another calls it.

A caller names a method of one of these, as in `peer.call(EngineService.read_status)`, so mypy
checks the arguments and the reply. AdaptiveCompute's service is `stream.TokenSource`.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Protocol, TypeAlias

from pydantic import BaseModel

from cluster.messages import (
    AdaptiveOutcome,
    AdminReply,
    Failover,
    KeptConfig,
    ProfilerCall,
    Rejection,
    ResourceAddress,
)
from cluster.stream import Deliver, GenerationRequest
from cluster.transport.fleet import Member
from scheduler_plugin.config import LiveConfig, SchedulerStatus

if TYPE_CHECKING:
    from prometheus_client.core import Metric
    from vllm.config import KVEventsConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.metrics.stats import IterationStats

    from cluster.routing.prefixes import PrefixIndex, PromptKeys

UsageEntry: TypeAlias = "IterationStats | AdaptiveOutcome | Rejection | Failover"


class EngineService(Protocol):
    """One data-parallel rank, over a link."""

    async def generate(self, request: GenerationRequest, pool: str, deliver: Deliver) -> None:
        """As `TokenSource.generate`. The request counts towards the load of `pool`."""

    async def cached_prefixes(self, deliver: Callable[[PrefixIndex | PromptKeys], None]) -> None:
        """Deliver the rank's index, then each prompt that it adds. A reset gives a new index."""

    async def release_prefill(self, request_id: str) -> None:
        """Free the blocks that this prefill rank holds for a request. None may be reading them."""

    async def pickled_config(self) -> bytes:
        """The `VllmConfig` that this rank resolved."""

    async def config_to_keep(self) -> bytes:
        """The same, without its secrets."""

    async def add_lora(self, lora_request: LoRARequest) -> bool: ...

    async def reset_prefix_cache(
        self, of_running: bool = False, of_connector: bool = False
    ) -> bool:
        """False while running requests hold blocks, unless `of_running` preempts them."""

    async def reset_encoder_cache(self) -> None: ...

    async def profile(self, call: ProfilerCall) -> None: ...

    async def probe_forward(self) -> None:
        """Fails unless the core is busy, or can run the model."""

    async def kv_event_source(self) -> KVEventsConfig | None:
        """Where this rank publishes its cache's events, if it does."""

    async def read_status(self) -> SchedulerStatus:
        """Ask the engine core, which answers between two steps."""

    async def last_status(self) -> SchedulerStatus:
        """The core's latest answer, with no wait."""

    async def reconfigure(self, config: LiveConfig, version: int) -> SchedulerStatus:
        """A version below the core's own is ignored."""

    async def metrics(self) -> list[Metric]: ...

    async def record_usage(self, usage: list[UsageEntry]) -> None:
        """Take a Gateway's figures. Only a Gateway sees requests as users do, without probes."""


class GatewayService(Protocol):
    """A Gateway, over a link from another Gateway."""

    async def metrics(self) -> list[Metric]:
        """Its own series only."""

    async def open_requests(self) -> int: ...


class ControllerService(Protocol):
    """The Controller, through a Serve handle."""

    async def admit(self, deployment: str, member: Member) -> str | None:
        """Bring a new replica to the live settings, over a link. Returns why not, if it failed."""

    async def kept_config(self, model: str, config_hash: str) -> KeptConfig | None:
        """None unless the model may sleep, and an engine with this hash has run."""

    async def read(self, resource: ResourceAddress) -> AdminReply: ...

    async def change(
        self, resource: ResourceAddress, change: BaseModel | None, if_version: Container[int] | None
    ) -> AdminReply:
        """Apply the fields that `change` sets, or the starting values if it is None."""
