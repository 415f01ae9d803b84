"""What the builder tells each Gateway. A redeploy that changes any of it replaces the Gateways."""

from dataclasses import dataclass
from typing import Any

from deployments.gateway.config import GatewaySettings


@dataclass(frozen=True)
class GatewaySpec:
    options: dict[str, Any]
    """All `vllm serve` options, by their underscore names."""
    settings: GatewaySettings
    starts_with_early_exit: bool
    """Decides how reasoning is parsed, which no live change alters."""
    ack_timeout_s: float
    data_parallel_ranks: int
    has_prefill_groups: bool = False
