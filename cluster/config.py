"""How engines are run, watched and scaled."""

import re
import zlib
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BaseModel, ConfigDict, Field, create_model

ENGINE = "Engine"
PREFILL_ENGINE = "PrefillEngine"
CONTROLLER = "Controller"
GATEWAY = "Gateway"
ADAPTIVE_COMPUTE = "AdaptiveCompute"

Role = Literal["both", "decode", "prefill"]
"""What an engine is for. It is `both` unless there are prefill groups."""

NO_PREFILL_GROUPS = (
    "This server has no prefill groups. To have some, deploy it with prefill.groups."
)


def deployment_name(kind: str, model: str) -> str:
    """Each model under `models` has deployments of its own. Serve puts their names in paths."""
    if not model:
        return kind
    plain = re.sub(r"[^A-Za-z0-9.-]", "-", model)[:48]
    return f"{kind}-{plain}" + ("" if plain == model else f"-{zlib.crc32(model.encode()):08x}")


def engine_kind(role: Role) -> str:
    return PREFILL_ENGINE if role == "prefill" else ENGINE


class PrefillRouting(TypedDict):
    """How a decode rank sends prompts to the prefill groups. Serve carries it as JSON."""

    config_hash: str
    """Only prefill engines with this hash are used."""
    min_tokens: int
    by_cache: bool


@dataclass(frozen=True)
class RoutingSpec:
    """How a Gateway or an AdaptiveCompute replica sends requests to the engines."""

    config_hash: str
    """Only engines with this hash are used."""
    failover_wait_s: float
    by_cache: bool


class ClusterSettings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False
    )

    max_groups: int = Field(default=1, ge=1, le=1024)
    """Add whole groups under load, up to this many. At or below `groups`, none are added."""

    queue_depth: int = Field(default=8, ge=1)
    """Add a group when more requests than this wait on the average rank."""

    upscale_delay_s: float = Field(default=30, ge=0)
    """How long load must stay high before a replica or group is added."""

    downscale_delay_s: float = Field(default=600, ge=0)
    """How long load must stay low before a replica or group is removed."""

    routing: Literal["cache_aware", "least_loaded"] = "cache_aware"
    """Send a request to the rank that has its prefix cached, if that is not much busier, or always
    to the least loaded."""

    probe_slots: int = Field(default=8, ge=0, le=256)
    """Slots on each rank, above `max_num_seqs`, that only probes may take."""

    cpu_threads: int = Field(default=0, ge=0)
    """Threads for each rank on a CPU. With 0, a node's cores are shared out among its ranks."""

    stall_timeout_s: float = Field(default=300, ge=1)
    """Restart a group when one engine step lasts longer than this."""

    drain_timeout_s: float = Field(default=300, ge=1)
    """How long streams may run on a replica that is being removed or replaced."""

    failover_wait_s: float = Field(default=900, ge=0)
    """How long a stream waits for a group that can continue it. Allow for a restart."""

    ack_timeout_s: float = Field(default=5, gt=0, le=300)
    """How long an admin call waits for the slowest engine core."""


class PrefillSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    groups: int = Field(default=0, ge=0, le=1024)
    """Groups that only prefill long prompts. `groups` then counts those that decode."""

    max_groups: int = Field(default=0, ge=0, le=1024)
    """Add prefill groups under load, up to this many. At or below `prefill.groups`, none are
    added."""

    min_tokens: int = Field(default=2048, ge=2)
    """A prompt with fewer uncached tokens than this is prefilled where it decodes."""

    engine: dict[str, Any] = {}
    """The options of `vllm serve` in which prefill groups differ from the others."""


def change_body_for(settings: type[BaseModel]) -> type[BaseModel]:
    """The body of a PATCH: any of `settings`. A null unsets one that may be unset."""
    fields: dict[str, Any] = {
        name: (Annotated[field.annotation, Field(), *field.metadata], None)
        for name, field in settings.model_fields.items()
    }
    name = settings.__name__.replace("Settings", "Change")
    return create_model(name, __config__=ConfigDict(extra="forbid", strict=True), **fields)
