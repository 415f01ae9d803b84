"""Checks that a start on this machine alone can work, before Ray starts or any weights load."""

import argparse
import math
from collections.abc import Iterator, Mapping, Sequence

import ray
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed.nixl_utils import is_nixl_available
from vllm.entrypoints.common.cli_args import init_parser_plugin, validate_api_server_args
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from deployments.engine import boot
from deployments.local import machine
from deployments.patches import ray_start
from deployments.problems import Problems, SettingsError, explain
from deployments.settings import prefill_names
from deployments.settings.engine_options import PARALLEL_SIZES
from deployments.settings.model_shape import ModelShape
from deployments.settings.plan import Plan
from deployments.settings.sizing import sharing
from ubatch.gpu.checks import host_problems
from ubatch.gpu.config import expert_parallel_gpus, uses_deep_ep
from ubatch.gpu.deepep_limits import LOW_LATENCY, budget_problems

_GIB = 2**30
_PROCESS_BYTES_PER_RANK = 2 * _GIB
"""An Engine actor and its core, each with torch and vLLM loaded."""
_MOST_FOR_WEIGHTS = 0.95
"""The share of a GPU's memory that weights may take. CUDA and the KV cache need the rest."""
_ONLY_ON_A_CLUSTER = " One rank can span the nodes of a Ray cluster, if you set engine.nnodes."


def review_local_start(plan: Plan, problems: Problems) -> float:
    """Check one model alone. Returns the bytes of memory that its CPU engines need, if known."""
    specs, present = [each.spec for each in plan.roles], machine.gpu_count()
    needed = sum(spec.gpus for spec in specs)
    if needed > present:
        is_too_wide = max(spec.gpus_per_rank for spec in specs) > present > 0
        problems.add(
            f"device=gpu with {_size(*plan.roles)} needs {needed} GPUs, and this machine has "
            f"{present}. To check it for a cluster, use `thinkserve serve --dry-run --nodes "
            "2x8xH100`." + (_ONLY_ON_A_CLUSTER if is_too_wide else "")
        )
    if plan.prefill and not is_nixl_available():
        problems.add(
            "prefill.groups needs NIXL, which is not installed. In thinkserve's folder, run "
            "`make install`, or `pip install '.[nixl]'`."
        )
    with problems.collecting():
        init_parser_plugin(plan.args)
        validate_api_server_args(plan.args)
    if needed and not present:
        return 0  # vLLM builds a config for GPUs only where there is one.
    if plan.is_recalled:
        return 0  # The other checks need its files, and it passed them before.
    configs = []
    for each in plan.roles:
        with prefill_names.problems_of(each.spec.role, problems) as found:
            configs.append(_review_engines(each, found))
    if needed or not all(configs):
        return 0
    return _review_host_memory(plan, list(filter(None, configs)), problems)


def problems_together(plans: Sequence[Plan], memory: Mapping[str, float]) -> Iterator[str]:
    """Whether the models fit beside each other. `memory` is what each needs when it is awake."""
    gpus = {plan.name: plan.awake.gpus for plan in plans}
    yield from sharing.shortages(plans, gpus, machine.gpu_count(), "this machine", sharing.GPUS)
    gibs = {name: size / _GIB for name, size in memory.items()}
    present = _host_memory_bytes(plans[0]) / _GIB
    yield from sharing.shortages(plans, gibs, present, "this machine", sharing.MEMORY)


def _host_memory_bytes(plan: Plan) -> int:
    """In a redeploy, the models that are already running hold part of what they are counted for."""
    may_be_running = plan.name and ray.is_initialized()
    return ray_start.memory_limit_bytes() if may_be_running else machine.free_memory_bytes()


def _review_engines(plan: Plan, problems: Problems) -> VllmConfig | None:
    on_gpus = plan.spec.device == "gpu"
    if on_gpus and uses_deep_ep(plan.args):
        problems.add(*host_problems(plan.args.all2all_backend))
    if (config := _vllm_config(plan, problems)) is None:
        problems.add(*_budget_problems(plan.args))
        return None
    problems.add(*boot.config_problems(plan.spec, config))
    if on_gpus:
        problems.add(*_gpu_memory_problems(plan, config))
    return config


def _vllm_config(plan: Plan, problems: Problems) -> VllmConfig | None:
    """None if the options are wrong. vLLM reports only the first fault that it finds."""
    if not problems.engine_is_valid:
        return None
    try:
        return boot.unchecked_config(plan.spec.rank, {"data_parallel_size": plan.spec.group_size})
    except Exception as error:  # vLLM refuses an option with errors of every type.
        problems.add(*explain(error))
        return None


def check_port(host: str, port: int) -> None:
    if problem := machine.why_cannot_listen(host, port):
        raise SettingsError(
            f"Cannot listen on {host}, port {port}: {problem}. Choose another engine.port."
        )


def _budget_problems(args: argparse.Namespace) -> Iterator[str]:
    if uses_deep_ep(args) and args.all2all_backend == LOW_LATENCY and args.max_num_batched_tokens:
        yield from budget_problems(expert_parallel_gpus(args), args.max_num_batched_tokens)


def _review_host_memory(plan: Plan, configs: list[VllmConfig], problems: Problems) -> float:
    """CPU engines of every role share this machine's memory."""
    model, needed = configs[0].model_config, 0
    if (shape := _shape_of(model)) is None:
        return 0
    for each, config in zip(plan.roles, configs, strict=True):
        weights = shape.bytes_per_rank(each.spec.group_size, model.dtype.itemsize)
        per_worker = config.cache_config.kv_cache_memory_bytes + _PROCESS_BYTES_PER_RANK
        needed += (weights + per_worker * config.parallel_config.world_size) * each.spec.ranks
    if needed > (present := _host_memory_bytes(plan)):
        shortage = _shortage(plan.roles, model, needed, "free memory", present)
        problems.add(f"{shortage} Choose a smaller model, or fewer ranks.")
    return needed


def _gpu_memory_problems(plan: Plan, config: VllmConfig) -> Iterator[str]:
    spec, model = plan.spec, config.model_config
    if (shape := _shape_of(model)) is None or plan.args.cpu_offload_gb:
        return
    weights = shape.bytes_per_rank(spec.group_size, model.dtype.itemsize)
    # The estimate is too high where layers differ, or the experts have fewer bits.
    overestimate = shape.bytes_per_rank(1, model.dtype.itemsize) / _checkpoint_bytes(plan)
    share = min(config.cache_config.gpu_memory_utilization or 1, _MOST_FOR_WEIGHTS)
    needed = weights / max(1, overestimate) / spec.gpus_per_rank / share
    if needed > (present := machine.gpu_memory_bytes()):
        shortage = _shortage([plan], model, needed, "memory on each GPU", present)
        yield f"{shortage} Spread it over more GPUs, or choose a smaller or more quantized model."


def _shape_of(model: ModelConfig) -> ModelShape | None:
    """Unlike the plan's, this has `hf_overrides`. None if the size of a weight is unknown."""
    shape = ModelShape.of(model.hf_text_config)
    return None if model.quantization and not shape.quantized_bits else shape


def _shortage(
    plans: Sequence[Plan], model: ModelConfig, needed: float, where: str, present: int
) -> str:
    return (
        f"model={plans[0].args.model!r} in {model.quantization or model.dtype} with "
        f"{_size(*plans)} needs at least {needed / _GIB:.1f} GiB of {where}, and there is "
        f"{present / _GIB:.1f} GiB."
    )


def _checkpoint_bytes(plan: Plan) -> float:
    index = get_hf_file_to_dict("model.safetensors.index.json", plan.args.model, plan.args.revision)
    return (index or {}).get("metadata", {}).get("total_size") or math.inf


def _size(*plans: Plan) -> str:
    settings = []
    for plan in plans:
        prefix = "prefill." if plan.spec.role == "prefill" else ""
        sizes = {name: getattr(plan.args, name) for name in PARALLEL_SIZES}
        settings.append(f"{prefix}groups={plan.settings.groups}")
        settings += [f"{prefix}engine.{name}={size}" for name, size in sizes.items() if size > 1]
    return ", ".join(settings)
