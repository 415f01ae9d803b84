"""What is served when no model is named."""

from collections.abc import Mapping
from typing import Any

CPU_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ONE_GPU_MODEL = "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B"
MANY_GPU_MODEL = "Qwen/Qwen3-30B-A3B"

# vLLM's thresholds suit batches that a CPU never reaches.
_CPU_THRESHOLDS = {"dbo_decode_token_threshold": 4, "dbo_prefill_token_threshold": 16}


def default_options(
    given: Mapping[str, Any], *, on_cpu: bool, gpus: int, has_deep_ep: bool
) -> dict[str, Any]:
    """Engine options to go under `given`, the user's own, parsed. None contradicts those."""
    if not on_cpu and gpus <= 1:
        return {"model": ONE_GPU_MODEL}

    per_rank = given.get("tensor_parallel_size", 1) * given.get("pipeline_parallel_size", 1)
    ranks = given.get("data_parallel_size", 2 if on_cpu else max(1, gpus // per_rank))
    options = {
        "model": CPU_MODEL if on_cpu else MANY_GPU_MODEL,
        "data_parallel_size": ranks,
        "enable_expert_parallel": ranks * per_rank > 1,
    }
    has_all_to_all = ranks > 1 and given.get("enable_expert_parallel", True)
    if not has_all_to_all or not (on_cpu or has_deep_ep):
        return options

    if "enable_dbo" not in given:
        options["ubatch_size"] = 2
    if on_cpu:
        count = given.get("ubatch_size", 2)
        return options | {name: max(tokens, count) for name, tokens in _CPU_THRESHOLDS.items()}
    return options | {"all2all_backend": "deepep_high_throughput"}
