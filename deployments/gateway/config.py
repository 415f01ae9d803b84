"""How many Gateways run, and the limits that they put on requests."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_NESTING = 64
"""The deepest nesting of JSON arrays and objects in a request body."""


class GatewaySettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    replicas: int = Field(default=1, ge=1, le=1024)
    """Gateway replicas to keep, and as many of AdaptiveCompute."""

    max_replicas: int = Field(default=1, ge=1, le=1024)
    """The most replicas of Gateway, and of AdaptiveCompute. Each scales on its own load."""

    streams_per_replica: int = Field(default=256, ge=1)
    """Add a Gateway or AdaptiveCompute replica above this many open streams for each."""

    max_requests: int = Field(default=4096, ge=1)
    """Choices, running or queued, that one Gateway holds. Beyond that it answers 503."""

    ingress: Literal["auto", "proxy"] = "auto"
    """With auto, a plain start on one machine runs no Serve proxy: the Gateways listen."""

    chunks_per_s: int = Field(default=250, ge=1)
    """Stream chunks a second, from one Gateway, beyond which each carries several tokens."""

    max_body_bytes: int = Field(default=32 * 2**20, ge=1024)
    """The largest request body. A larger one gets a 413."""
