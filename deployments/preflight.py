"""Checks that a start on this machine alone can work, before Ray starts or any weights load."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm.config import VllmConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from cluster import boot
from deployments import machine
from deployments.engine_options import PARALLEL_SIZES
from deployments.model_shape import ModelShape
from deployments.plan import Plan
from deployments.problems import Problems, SettingsError
from ubatch.gpu.checks import host_problems
from ubatch.gpu.config import uses_deep_ep

_GIB = 2**30
_PROCESS_BYTES_PER_RANK = 2 * _GIB
"""An Engine actor and its core, each with torch and vLLM loaded."""


def check_local_start(plan: Plan) -> None:
    problems = Problems()
    review_local_start(plan, problems)
    problems.refuse()


def review_local_start(plan: Plan, problems: Problems) -> None:
    spec = plan.spec
    needed, present = spec.ranks * spec.gpus_per_rank, machine.gpu_count()
    if needed > present:
        problems.add(
            f"device=gpu with {_size(plan)} needs {needed} GPUs, and this machine has {present}."
        )
    if needed and not present:
        return  # vLLM builds a config for GPUs only where there is one.
    if needed and uses_deep_ep(plan.args):
        problems.add(*host_problems(plan.args.all2all_backend))
    if not problems.has_model:
        return

    def build(options: dict[str, Any]) -> VllmConfig:
        ranks = spec.group_size if "data_parallel_size" in options else 1
        return boot.unchecked_config(replace(spec, options=options), {"data_parallel_size": ranks})

    config = problems.until_accepted(build, dict(spec.options))
    if config is None:
        return
    problems.add_conflicts(*boot.config_problems(spec, config))
    if plan.shape and (plan.shape.quantized_bits or config.model_config.quantization is None):
        problems.add(*_memory_problems(plan, plan.shape, config))


def check_port(host: str, port: int) -> None:
    if problem := machine.why_cannot_listen(host, port):
        raise SettingsError(
            f"Cannot listen on {host}, port {port}: {problem}. Choose another engine.port."
        )


def _memory_problems(plan: Plan, shape: ModelShape, config: VllmConfig) -> Iterator[str]:
    spec, model = plan.spec, config.model_config
    weights = shape.bytes_per_rank(spec.group_size, model.dtype.itemsize)
    if spec.device == "cpu":
        per_rank = weights + config.cache_config.kv_cache_memory_bytes + _PROCESS_BYTES_PER_RANK
        needed, present, where = per_rank * spec.ranks, machine.free_memory_bytes(), "free memory"
        advice = "Choose a smaller model, or fewer ranks."
    elif plan.args.cpu_offload_gb:
        return
    else:
        # The estimate is too high where layers differ, or the experts have fewer bits.
        overestimate = shape.bytes_per_rank(1, model.dtype.itemsize) / _checkpoint_bytes(plan)
        needed, where = weights / max(1, overestimate) / spec.gpus_per_rank, "memory on each GPU"
        present = machine.gpu_memory_bytes()
        advice = "Spread it over more GPUs, or choose a smaller or more quantized model."
    if needed > present:
        yield (
            f"model={plan.args.model!r} in {model.quantization or model.dtype} with {_size(plan)} "
            f"needs at least {needed / _GIB:.1f} GiB of {where}, and there is "
            f"{present / _GIB:.1f} GiB. {advice}"
        )


def _checkpoint_bytes(plan: Plan) -> float:
    index = get_hf_file_to_dict("model.safetensors.index.json", plan.args.model, plan.args.revision)
    return (index or {}).get("metadata", {}).get("total_size") or math.inf


def _size(plan: Plan) -> str:
    sizes = [
        f"engine.{n}={getattr(plan.args, n)}" for n in PARALLEL_SIZES if getattr(plan.args, n) > 1
    ]
    return ", ".join([f"groups={plan.settings.groups}", *sizes])
