"""What the builder tells each Gateway."""

from dataclasses import dataclass
from typing import Any

from cluster.config import RoutingSpec
from deployments.gateway.config import GatewaySettings

SERVER_OPTIONS = frozenset(
    """
    host port root_path api_key middleware enable_request_id_headers sse_keep_alive_interval
    allow_credentials allowed_origins allowed_methods allowed_headers
    disable_fastapi_docs enable_offline_docs enable_server_load_tracking
    disable_uvicorn_access_log disable_access_log_for_endpoints uvicorn_log_level
    """.split()  # noqa: SIM905
)
"""The options of `vllm serve` that concern the server as a whole, and no one model."""


@dataclass(frozen=True)
class ModelSpec:
    """One model, as a Gateway serves it."""

    options: dict[str, Any]
    """Its `vllm serve` options, by their underscore names."""
    routing: RoutingSpec
    starts_with_early_exit: bool
    """Decides how reasoning is parsed, which no live change alters."""
    ack_timeout_s: float
    data_parallel_ranks: int
    has_prefill_groups: bool = False
    name: str = ""
    """Its key under `models`. Empty on a server that has no such section."""
    may_sleep: bool = False
    """Whether it scales to zero, with `groups: 0`."""


@dataclass(frozen=True)
class GatewaySpec:
    """A redeploy that changes any of this replaces the Gateways."""

    options: dict[str, Any]
    """Those in `SERVER_OPTIONS`."""
    settings: GatewaySettings
    only_model: ModelSpec | None
    """None if there is a `models` section. Those change on running Gateways."""
