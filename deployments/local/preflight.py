"""Checks that a start on this machine alone can work, before Ray starts or any weights load."""

import argparse
import math
from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.entrypoints.common.cli_args import init_parser_plugin, validate_api_server_args
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from deployments.engine import boot
from deployments.local import machine
from deployments.problems import Problems, SettingsError, explain
from deployments.settings.engine_options import PARALLEL_SIZES
from deployments.settings.model_shape import ModelShape
from deployments.settings.plan import Plan
from ubatch.gpu.checks import host_problems
from ubatch.gpu.config import expert_parallel_gpus, uses_deep_ep
from ubatch.gpu.deepep_limits import LOW_LATENCY, budget_problems

_GIB = 2**30
_PROCESS_BYTES_PER_RANK = 2 * _GIB
"""An Engine actor and its core, each with torch and vLLM loaded."""
_MOST_FOR_WEIGHTS = 0.95
"""The share of a GPU's memory that weights may take. CUDA and the KV cache need the rest."""
_ONLY_ON_A_CLUSTER = " One rank can span the nodes of a Ray cluster, if you set engine.nnodes."


def review_local_start(plan: Plan, problems: Problems) -> None:
    spec = plan.spec
    needed, present = spec.ranks * spec.gpus_per_rank, machine.gpu_count()
    if needed > present:
        problems.add(
            f"device=gpu with {_size(plan)} needs {needed} GPUs, and this machine has {present}. "
            "To check it for a cluster, use `thinkserve serve --dry-run --nodes 2x8xH100`."
            + (_ONLY_ON_A_CLUSTER if spec.gpus_per_rank > present > 0 else "")
        )
    with problems.collecting():
        init_parser_plugin(plan.args)
        validate_api_server_args(plan.args)
    if needed and not present:
        return  # vLLM builds a config for GPUs only where there is one.
    if needed and uses_deep_ep(plan.args):
        problems.add(*host_problems(plan.args.all2all_backend))
    if (config := _vllm_config(plan, problems)) is None:
        problems.add(*_budget_problems(plan.args))
    else:
        problems.add(*boot.config_problems(spec, config), *_memory_problems(plan, config))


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


def _memory_problems(plan: Plan, config: VllmConfig) -> Iterator[str]:
    spec, model = plan.spec, config.model_config
    shape = ModelShape.of(model.hf_text_config)  # Unlike the plan's, this has `hf_overrides`.
    if model.quantization and not shape.quantized_bits:
        return
    weights = shape.bytes_per_rank(spec.group_size, model.dtype.itemsize)
    if spec.device == "cpu":
        per_worker = config.cache_config.kv_cache_memory_bytes + _PROCESS_BYTES_PER_RANK
        per_rank = weights + per_worker * config.parallel_config.world_size
        needed, present, where = per_rank * spec.ranks, machine.free_memory_bytes(), "free memory"
        advice = "Choose a smaller model, or fewer ranks."
    elif plan.args.cpu_offload_gb:
        return
    else:
        # The estimate is too high where layers differ, or the experts have fewer bits.
        overestimate = shape.bytes_per_rank(1, model.dtype.itemsize) / _checkpoint_bytes(plan)
        share = min(config.cache_config.gpu_memory_utilization or 1, _MOST_FOR_WEIGHTS)
        needed = weights / max(1, overestimate) / spec.gpus_per_rank / share
        present, where = machine.gpu_memory_bytes(), "memory on each GPU"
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
