"""The engines that the settings ask for, and the part of that which one rank boots from."""

from dataclasses import dataclass, fields
from typing import Any, Literal, TypedDict

from vllm.engine.arg_utils import EngineArgs

from cluster.config import ClusterSettings, PrefillRouting, Role
from scheduler_plugin.config import SchedulerReconfigure

READ_ONLY_BY_A_GATEWAY = {
    "max_num_queued_tokens": "scheduler_config",
    "stream_interval": "scheduler_config",
    "allowed_local_media_path": "model_config",
    "allowed_media_domains": "model_config",
}
"""Engine options that only vLLM's front end reads, each with its part of vLLM's config."""
_ENGINE_OPTIONS = {field.name for field in fields(EngineArgs)}
_READ_BY_A_RANK = _ENGINE_OPTIONS - READ_ONLY_BY_A_GATEWAY.keys() | {"lora_modules"}


@dataclass(frozen=True)
class RankSpec:
    """What a rank boots from. A redeploy that changes any of it loads the model again."""

    options: dict[str, Any]
    """`vllm serve` options by their underscore names, without those of its front end."""
    device: Literal["cpu", "gpu"]
    group_size: int
    gpus_per_rank: int
    probe_slots: int
    cpu_threads: int
    role: Role = "both"

    @property
    def nnodes(self) -> int:
        """The nodes that the rank spans. It has one replica on each."""
        return int(self.options.get("nnodes") or 1)

    @property
    def gpus_per_replica(self) -> int:
        return self.gpus_per_rank // self.nnodes

    @property
    def gang_size(self) -> int:
        """The replicas of one group."""
        return self.group_size * self.nnodes


class RankLimits(TypedDict):
    """The cluster settings that a redeploy changes on running ranks, as Serve's `user_config`."""

    queue_depth: int
    stall_timeout_s: float
    prefill: PrefillRouting | None


@dataclass(frozen=True)
class EngineSpec:
    """All the engines of one model that have one role."""

    options: dict[str, Any]
    """`vllm serve` options by their underscore names, `model` among them."""
    device: Literal["cpu", "gpu"]
    groups: int
    """0 for a model that sleeps while it is idle. `max_ranks` is still at least one group."""
    group_size: int
    """Ranks that step together: the DP size of an MoE model, or 1."""
    gpus_per_rank: int
    scheduler: SchedulerReconfigure
    """The live values to start with."""
    settings: ClusterSettings
    role: Role = "both"

    @property
    def rank(self) -> RankSpec:
        # Each replica of a dense model is a group of its own, whatever their number.
        used = _READ_BY_A_RANK - ({"data_parallel_size"} if self.group_size == 1 else set())
        return RankSpec(
            {name: value for name, value in self.options.items() if _option_of(name) in used},
            self.device,
            self.group_size,
            self.gpus_per_rank,
            self.settings.probe_slots,
            self.settings.cpu_threads,
            self.role,
        )

    @property
    def data_parallel_ranks(self) -> int:
        """How many ranks `X-data-parallel-rank` can name: a group's, or all groups of one rank."""
        return self.group_size if self.group_size > 1 else self.max_ranks

    @property
    def routes_by_cache(self) -> bool:
        return self.settings.routing == "cache_aware" and self.max_ranks > 1

    @property
    def ranks(self) -> int:
        return self.groups * self.group_size

    @property
    def gpus(self) -> int:
        return self.ranks * self.gpus_per_rank

    @property
    def max_ranks(self) -> int:
        return max(self.groups, self.settings.max_groups) * self.group_size


def _option_of(name: str) -> str:
    """A dotted name is one key of a JSON option."""
    return name.partition(".")[0]
