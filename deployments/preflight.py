"""Checks that a start on this machine alone can work, before Ray starts or any weights load."""

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from cluster import boot
from deployments import machine
from deployments.model_shape import ModelShape
from deployments.plan import PARALLEL_SIZES, Plan
from deployments.settings import SettingsError

_GIB = 2**30
_PROCESS_BYTES_PER_RANK = 2 * _GIB
"""An Engine actor and its core, each with torch and vLLM loaded."""


def check_local_start(plan: Plan) -> None:
    spec = plan.spec
    needed, present = spec.ranks * spec.gpus_per_rank, machine.gpu_count()
    if needed > present:
        raise SettingsError(
            f"device=gpu with {_size(plan)} needs {needed} GPUs, and this machine has {present}."
        )
    config = boot.engine_config(spec, {"data_parallel_size": spec.group_size})
    if plan.shape is not None and config.model_config.quantization is None:
        _check_memory(plan, plan.shape, config)


def check_port(host: str, port: int) -> None:
    if problem := machine.why_cannot_listen(host, port):
        raise SettingsError(
            f"Cannot listen on {host}, port {port}: {problem}. Choose another engine.port."
        )


def _check_memory(plan: Plan, shape: ModelShape, config: VllmConfig) -> None:
    spec, dtype = plan.spec, config.model_config.dtype
    weights = shape.parameters_per_rank(spec.group_size) * dtype.itemsize
    if spec.device == "cpu":
        per_rank = weights + config.cache_config.kv_cache_memory_bytes + _PROCESS_BYTES_PER_RANK
        needed, present, where = per_rank * spec.ranks, machine.free_memory_bytes(), "free memory"
    elif plan.args.cpu_offload_gb:
        return
    else:
        needed, where = weights // spec.gpus_per_rank, "memory on each GPU"
        present = current_platform.get_device_total_memory()
    if needed > present:
        raise SettingsError(
            f"model={plan.args.model!r} in {dtype} with {_size(plan)} needs at least "
            f"{needed / _GIB:.1f} GiB of {where}, and there is {present / _GIB:.1f} GiB."
        )


def _size(plan: Plan) -> str:
    sizes = [
        f"engine.{n}={getattr(plan.args, n)}" for n in PARALLEL_SIZES if getattr(plan.args, n) > 1
    ]
    return ", ".join([f"groups={plan.settings.groups}", *sizes])
