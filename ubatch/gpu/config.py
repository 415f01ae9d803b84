"""The checks that need only the settings, so that a host with no GPU can run them."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from ubatch.config import Microbatching

DEEPEP_BACKENDS = ("deepep_low_latency", "deepep_high_throughput")
TWO_WAY_BACKENDS = (*DEEPEP_BACKENDS, "nixl_ep", "mooncake_ep")
LOW_LATENCY_BUDGET = 256
"""vLLM's default `max_num_batched_tokens` on the low-latency backends, which are for decoding."""

USE_TWO = "or use two microbatches (--enable-dbo)"


class _Engine(BaseModel):
    """The other engine options that matter here."""

    data_parallel_size: int = 1
    all2all_backend: str = "auto"
    moe_backend: str = "auto"
    max_num_batched_tokens: int | None = None
    enable_elastic_ep: bool = False
    enable_fault_tolerance: bool = False


def check_options(options: Mapping[str, Any]) -> None:
    """Raise a ValueError that gives the fix if GPUs cannot microbatch with these engine options.

    The options have vLLM's underscore names; absent or None is vLLM's default.
    """
    microbatching = Microbatching.from_options(options)
    if microbatching.count == 1:
        return
    engine = _Engine.model_validate({k: v for k, v in options.items() if v is not None})
    if microbatching.count > 2:
        _check_many_can_be_kept_correct(engine, microbatching.count)
    if engine.data_parallel_size > 1:
        _check_backend(engine, microbatching.count)
    _check_prefills_can_split(engine, microbatching.dbo_prefill_token_threshold)


def _check_many_can_be_kept_correct(engine: _Engine, count: int) -> None:
    if engine.data_parallel_size == 1:
        raise ValueError(
            f"{count} microbatches overlap only the expert all-to-all. Add --data-parallel-size "
            f"and --enable-expert-parallel, {USE_TWO} to overlap tensor-parallel all-reduces."
        )
    if engine.enable_elastic_ep:
        raise ValueError(
            f"Elastic expert parallelism rebuilds the MoE kernels and their buffers, which is not "
            f"safe with {count} microbatches. Drop --enable-elastic-ep, {USE_TWO}."
        )
    if engine.enable_fault_tolerance:
        raise ValueError(
            f"Fault tolerance resumes after a failed step, which with {count} microbatches leaves "
            f"their slots half used. Drop --enable-fault-tolerance, {USE_TWO}."
        )


def _check_backend(engine: _Engine, count: int) -> None:
    backends = TWO_WAY_BACKENDS if count == 2 else DEEPEP_BACKENDS
    if engine.all2all_backend not in backends:
        raise ValueError(
            f"all2all_backend={engine.all2all_backend} cannot run {count} microbatches. "
            f"Set --all2all-backend to one of {', '.join(backends)}."
        )
    if count > 2 and ("mega" in engine.moe_backend or "moe_ep" in engine.moe_backend):
        raise ValueError(
            f"moe_backend={engine.moe_backend} does its own all-to-all, so it cannot run "
            f"{count} microbatches over DeepEP. Drop --moe-backend, or drop --ubatch-size."
        )


def _check_prefills_can_split(engine: _Engine, threshold: int) -> None:
    budget = engine.max_num_batched_tokens
    if budget is not None and budget < threshold:
        raise ValueError(prefills_never_split(budget, threshold))


def prefills_never_split(budget: int, threshold: int) -> str:
    return (
        f"No step with a prefill can split: max_num_batched_tokens={budget} never reaches "
        f"dbo_prefill_token_threshold={threshold}. Set --dbo-prefill-token-threshold to {budget} "
        f"or less, or --max-num-batched-tokens to {threshold} or more."
    )
