"""The model and the engine options to use when no model is named."""

import math
from collections.abc import Mapping
from typing import Any

from ubatch.gpu import deepep_limits
from ubatch.gpu.config import LOW_LATENCY_BUDGET

CPU_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMALL_GPU_MODEL = "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
ONE_GPU_MODEL = "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B"
MANY_GPU_MODEL = "Qwen/Qwen3-30B-A3B"

_ONE_GPU_MODEL_GIB = 20
_MOE_EXPERTS = 128
_MOE_EXPERTS_GIB = 54
_MOE_REST_GIB = 9
"""On each rank: the other weights, activations, and a KV cache for one full context."""
_USABLE_SHARE = 0.9
_FIT_THE_CONTEXT_TO_MEMORY = -1

# vLLM's thresholds suit batches that a CPU never reaches.
_CPU_THRESHOLDS = {"dbo_decode_token_threshold": 4, "dbo_prefill_token_threshold": 16}


def default_options(
    given: Mapping[str, Any], *, on_cpu: bool, gpus: int, has_deep_ep: bool, gpu_gib: float = 80
) -> dict[str, Any]:
    """Default engine options that do not contradict `given`, which are the user's, parsed.

    `has_deep_ep` says that DeepEP is installed and that these GPUs can run it.
    """
    kinds = ("tensor", "pipeline", "prefill_context")
    per_rank = math.prod(given.get(f"{kind}_parallel_size", 1) for kind in kinds)
    that_fit = 2 if on_cpu else max(1, gpus // per_rank)
    ranks = given.get("data_parallel_size", 1 if given.get("nnodes", 1) > 1 else that_fit)
    if not on_cpu and not _serves_the_moe(given, min(gpus, ranks * per_rank), gpu_gib):
        return _dense(ranks, gpu_gib * per_rank)

    options = {
        "model": CPU_MODEL if on_cpu else MANY_GPU_MODEL,
        "data_parallel_size": ranks,
        "enable_expert_parallel": ranks * per_rank > 1,
    }
    if ranks == 1 or not given.get("enable_expert_parallel", True):
        return options
    if on_cpu:
        count = given.get("ubatch_size", 2)
        thresholds = {name: max(tokens, count) for name, tokens in _CPU_THRESHOLDS.items()}
        return options | _two_microbatches(given) | thresholds
    return options | (_deep_ep(given, ranks * per_rank) if has_deep_ep else {})


def _serves_the_moe(given: Mapping[str, Any], gpus: int, gpu_gib: float) -> bool:
    if gpus <= 1:
        return False
    fits = _MOE_EXPERTS_GIB / gpus + _MOE_REST_GIB <= _USABLE_SHARE * gpu_gib
    return fits or given.get("enable_expert_parallel", False)


def _dense(replicas: int, gib: float) -> dict[str, Any]:
    model = ONE_GPU_MODEL if gib >= _ONE_GPU_MODEL_GIB else SMALL_GPU_MODEL
    options = {"model": model, "max_model_len": _FIT_THE_CONTEXT_TO_MEMORY}
    return options | ({"data_parallel_size": replicas} if replicas > 1 else {})


def _deep_ep(given: Mapping[str, Any], gpus: int) -> dict[str, Any]:
    # Reasoning is mostly decoding, and high throughput turns CUDA graphs off. So that backend
    # is used only for steps that are too large for low latency.
    step = max(given.get("max_num_batched_tokens") or 0, given.get("max_num_seqs") or 0)
    is_large = step > LOW_LATENCY_BUDGET
    asks_to_split = given.get("enable_dbo") or given.get("ubatch_size", 0) > 1
    if is_large and not asks_to_split and "all2all_backend" not in given:
        return {}
    ours = deepep_limits.HIGH_THROUGHPUT if is_large else deepep_limits.LOW_LATENCY
    backend = given.get("all2all_backend", ours)
    if backend not in (deepep_limits.LOW_LATENCY, deepep_limits.HIGH_THROUGHPUT):
        return {}
    if any(deepep_limits.size_problems(backend, gpus, _MOE_EXPERTS)):
        return {}
    options = {"all2all_backend": backend} | _two_microbatches(given)
    budget = given.get("max_num_batched_tokens")
    if budget or backend == deepep_limits.LOW_LATENCY:
        threshold = prefill_threshold_within(budget or LOW_LATENCY_BUDGET)
        options["dbo_prefill_token_threshold"] = threshold
    return options


def prefill_threshold_within(budget: int) -> int:
    """vLLM's own `dbo_prefill_token_threshold`, 512, may be out of a token budget's reach."""
    return min(512, budget // 2)


def _two_microbatches(given: Mapping[str, Any]) -> dict[str, Any]:
    return {} if "enable_dbo" in given else {"ubatch_size": 2}
