"""From an `EngineSpec` to the vLLM config of one rank."""

import math
import os
from collections.abc import Mapping
from typing import Any

import ray
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform

from cluster import vllm_options
from cluster.config import EngineSpec
from scheduler_plugin.config import (
    Ceiling,
    Limits,
    LiveConfig,
    ReconfigureError,
    SchedulerReconfigure,
)
from scheduler_plugin.install import build_config
from scheduler_plugin.policies import installed_policies
from ubatch.gpu import checks as gpu_checks
from ubatch.gpu import install as gpu_install


def engine_config(spec: EngineSpec, placement: Mapping[str, Any]) -> VllmConfig:
    """Raises a `ValueError` that names the setting, and loads no weights."""
    if (spec.device == "cpu") != current_platform.is_cpu():
        raise ValueError(
            f"device={spec.device}, but on this node vLLM found {current_platform.device_type}."
        )
    args = AsyncEngineArgs.from_cli_args(vllm_options.parse({**spec.options, **placement}))
    # The cache mirrors one front end's, and any Gateway may feed any rank.
    args.mm_processor_cache_gb = 0
    if args.distributed_executor_backend is None:
        # Inside an actor vLLM would choose `ray`, and ask for the devices a second time.
        workers = args.tensor_parallel_size * args.pipeline_parallel_size
        args.distributed_executor_backend = "uni" if workers == 1 else "mp"

    if spec.device == "gpu":
        gpu_install.install(args)
    config = build_config(args, spec.settings.probe_slots)
    if spec.device == "gpu":
        gpu_checks.check(config)
    _check_starting_values(spec.scheduler, config)
    return config


def _check_starting_values(start: SchedulerReconfigure, config: VllmConfig) -> None:
    """The core checks them too, but only once it has loaded the weights."""
    sizes = config.scheduler_config
    ceiling = Ceiling(
        max_num_seqs=sizes.max_num_seqs - sizes.probe_room.slots,
        max_num_batched_tokens=sizes.max_num_batched_tokens - sizes.probe_room.tokens,
    )
    limits = Limits(
        ceiling=ceiling,
        max_model_len=config.model_config.max_model_len,
        chunked_prefill=sizes.enable_chunked_prefill,
        policies=tuple(installed_policies()),
    )
    at_boot = LiveConfig(**dict(ceiling), long_prefill_token_threshold=0, policy="fcfs")
    try:
        limits.check(at_boot.merged(start))
    except ReconfigureError as error:
        raise ValueError(f"scheduler.{error}.") from None


def device_ids(reserved: list[str]) -> list[int | str]:
    """The GPUs that Ray reserved, as `--device-ids` counts them.

    The node's other GPUs stay visible, because DeepEP and NCCL map their peers' memory.
    """
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [visible.split(",").index(gpu) for gpu in reserved]
    return [int(gpu) for gpu in reserved]


def choose_cpu_threads(spec: EngineSpec) -> None:
    """Ray sets OMP_NUM_THREADS to the actor's CPU reservation, which is only a token."""
    if spec.settings.cpu_threads or spec.groups > 1:
        threads = spec.settings.cpu_threads or _share_of_cores(spec.ranks)
        os.environ["OMP_NUM_THREADS"] = str(threads)
    else:  # The platform shares the cores within one group, and knows what suits the model.
        os.environ.pop("OMP_NUM_THREADS", None)


def _share_of_cores(ranks: int) -> int:
    nodes = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
    here = ray.get_runtime_context().get_node_id()
    cores = next(node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == here)
    return max(1, int(cores) // math.ceil(ranks / nodes))
