"""A tenant, and its entry in the tenants file."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from deployments.adaptive.config import check_overrides

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
"""A name stands in logs and in metrics' labels as it is."""

MAX_TENANTS = 1000


class TenantSettings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False
    )

    key_sha256: tuple[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")], ...]
    """The hex digests of its keys. With several, a key can be replaced with no outage."""

    weight: float = Field(default=1, ge=0.001, le=1000)
    """Its share of the engines while tenants compete, relative to the others' weights."""

    tokens_per_minute: int | None = Field(default=None, ge=1, le=10**12)
    """Prompt and output tokens, over all Gateways. Beyond that, new requests get a 429."""

    max_requests: int | None = Field(default=None, ge=1, le=10**9)
    """Open requests, over all Gateways. Beyond that, new ones get a 429."""

    models: tuple[str, ...] | None = None
    """The served names and adapters that it may use. Unset: all."""

    adaptive_compute: dict[str, Any] = Field(default_factory=dict)
    """Settings of early exit in which it differs from the server."""

    @field_validator("adaptive_compute")
    @classmethod
    def _are_live_settings(cls, values: dict[str, Any]) -> dict[str, Any]:
        check_overrides(values)
        return values


_USUAL_SETTINGS = TenantSettings(key_sha256=())


@dataclass(frozen=True)
class Tenant:
    name: str
    settings: TenantSettings = _USUAL_SETTINGS
    plain_key_digest: str = field(default="", repr=False)

    @property
    def owner(self) -> str:
        """Whose a stored response is. After a redeploy, `key-1` may be someone else's name."""
        return self.plain_key_digest or self.name


NOBODY = Tenant("")
"""The sender of every request, on a server that has no tenants."""
