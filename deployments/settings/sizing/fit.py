"""One layout on one cluster: where its ranks go, what they hold, and what would stop them."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from vllm.config import CacheConfig, ModelConfig, ParallelConfig
from vllm.engine.arg_utils import AsyncEngineArgs

from deployments.engine import boot
from deployments.problems import explain
from deployments.settings.engine_options import PARALLEL_SIZES
from deployments.settings.sizing import kv_cache
from deployments.settings.sizing.memory import DOUBT, GpuMemory, StepLimits
from deployments.settings.sizing.nodes import GIB, Nodes
from deployments.settings.sizing.placement import ALONE, OtherRole, PlacedRank, place
from deployments.settings.sizing.weights import Weights
from ubatch.gpu import deepep_limits
from ubatch.gpu.config import expert_parallel_gpus, uses_deep_ep

_PARALLEL_OPTIONS = (
    *PARALLEL_SIZES,
    "decode_context_parallel_size",
    "enable_expert_parallel",
    "all2all_backend",
)
_FIT_THE_CONTEXT_TO_MEMORY = -1
_CONTEXT_STEP = 1024


@dataclass(frozen=True)
class SizedModel:
    """What does not depend on the layout."""

    config: ModelConfig
    weights: Weights

    @classmethod
    def read(cls, args: argparse.Namespace) -> Self:
        engine = AsyncEngineArgs.from_cli_args(args)
        if engine.dtype == "auto":  # vLLM would ask this machine, and a CPU would choose 32 bits.
            engine.dtype = "bfloat16"
        config = engine.create_model_config()
        return cls(config, Weights.of(config))


@dataclass(frozen=True)
class Layout:
    """Groups that are all alike."""

    groups: int
    args: argparse.Namespace
    """A rank's options. `data_parallel_size` is the number of ranks in a group."""
    other: OtherRole = ALONE

    def changed(self, groups: int, **options: Any) -> Self:
        return replace(self, groups=groups, args=argparse.Namespace(**vars(self.args) | options))

    @property
    def ranks(self) -> int:
        return self.groups * self.args.data_parallel_size

    def placed_on(self, nodes: Nodes) -> list[PlacedRank]:
        """Raises a `ValueError` that gives the reason if the ranks do not all fit."""
        group = [boot.workers_per_rank(self.args)] * self.args.data_parallel_size
        return place([group] * self.groups, nodes, self.args.nnodes, self.other)


@dataclass(frozen=True)
class Fit:
    model: SizedModel
    layout: Layout
    nodes: Nodes
    ranks: list[PlacedRank]
    """Empty if they cannot all be placed."""
    memory: GpuMemory | None
    """None if vLLM cannot split the model in this way."""
    problems: list[str]
    caveats: list[str]

    @classmethod
    def of(cls, model: SizedModel, layout: Layout, nodes: Nodes) -> Self:
        args, ranks, problems = layout.args, [], []
        try:
            ranks = layout.placed_on(nodes)
        except ValueError as error:
            problems.append(str(error))
        try:
            config = _rank_config(model.config, args)
        except (ValueError, NotImplementedError) as error:
            return cls(model, layout, nodes, ranks, None, problems + explain(error), [])
        memory = GpuMemory.of(args, config, model.weights, nodes.gpu)
        problems += _deep_ep_problems(config, ranks, nodes, memory.limits)
        problems += _memory_problems(memory, model.config, nodes)
        caveats = [*kv_cache.caveats(config), *_caveats(model, args, memory)]
        return cls(model, layout, nodes, ranks, memory, list(dict.fromkeys(problems)), caveats)

    @property
    def context(self) -> int:
        """The longest chain that a rank accepts."""
        model = self.model.config
        if self.memory and model.original_max_model_len == _FIT_THE_CONTEXT_TO_MEMORY:
            return self.memory.longest_context(model.max_model_len) or model.max_model_len
        return model.max_model_len

    @property
    def is_tight(self) -> bool:
        """Whether it fits only if the guess at working memory is not too low."""
        if self.problems or not self.memory:
            return False
        return any(_memory_problems(self.memory, self.model.config, self.nodes, DOUBT))


def _rank_config(model: ModelConfig, args: argparse.Namespace) -> kv_cache.RankConfig:
    options = {name: getattr(args, name) for name in _PARALLEL_OPTIONS}
    # With no executor named, vLLM would count the GPUs of this machine.
    parallel = ParallelConfig(**options, distributed_executor_backend="mp")
    model.verify_with_parallel_config(parallel)
    if parallel.pipeline_parallel_size > model.get_total_num_hidden_layers():
        raise ValueError("engine.pipeline_parallel_size is more than the model's layers.")
    state_dtype = args.mamba_ssm_cache_dtype
    if state_dtype == "auto":
        state_dtype = getattr(model.hf_text_config, "mamba_ssm_dtype", None) or "auto"
    cache = CacheConfig(
        block_size=args.block_size or CacheConfig.DEFAULT_BLOCK_SIZE,
        cache_dtype=args.kv_cache_dtype,
        enable_prefix_caching=args.enable_prefix_caching is not False,
        gpu_memory_utilization=args.gpu_memory_utilization,
        mamba_cache_dtype=args.mamba_cache_dtype,
        mamba_ssm_cache_dtype=state_dtype,
    )
    return kv_cache.RankConfig(model, parallel, cache)


def _deep_ep_problems(
    config: Any, ranks: list[PlacedRank], nodes: Nodes, limits: StepLimits
) -> Iterator[str]:
    parallel = config.parallel_config
    if not uses_deep_ep(parallel):
        return
    yield from deepep_limits.gpu_problems(nodes.gpu.name, divmod(nodes.gpu.capability, 10))
    if parallel.all2all_backend == deepep_limits.LOW_LATENCY:
        yield from deepep_limits.budget_problems(expert_parallel_gpus(parallel), limits.tokens)
    size = parallel.data_parallel_size
    for first in range(0, len(ranks), size):
        try:
            boot.check_nodes(config, [str(r.shares[0].node) for r in ranks[first : first + size]])
        except ValueError as error:
            yield str(error).splitlines()[0]
            return


def _memory_problems(
    memory: GpuMemory, model: ModelConfig, nodes: Nodes, error: float = 0
) -> Iterator[str]:
    fits_itself = model.original_max_model_len == _FIT_THE_CONTEXT_TO_MEMORY
    context = 1 if fits_itself else model.max_model_len
    if memory.free(error) <= 0:
        yield (
            f"Each GPU needs {gib(memory.weights)} for weights and about {gib(memory.working)} "
            f"to work in, and vLLM may use {gib(memory.usable)} of each {nodes.kind}."
        )
    elif (memory.fixed_cache or 0) > memory.free(error):
        yield (
            f"The KV cache is set to {gib(memory.fixed_cache or 0)}, and each {nodes.kind} has "
            f"about {gib(memory.free())} left for it. Set a smaller one, or leave it to vLLM."
        )
    elif memory.needed_to_start(context) > memory.cache(error):
        safe = memory.longest_context(context, DOUBT) // _CONTEXT_STEP * _CONTEXT_STEP
        yield (
            f"One request of the full context, {context:,} tokens, needs "
            f"{gib(memory.needed_to_start(context))} of KV cache, and each {nodes.kind} has about "
            f"{gib(memory.cache())}." + (f" Set --max-model-len to {safe} or less." if safe else "")
        )


def _caveats(model: SizedModel, args: argparse.Namespace, memory: GpuMemory) -> Iterator[str]:
    if model.weights.is_rough:
        yield "transformers cannot build this model, so its weights are only a lower bound."
    if args.speculative_config:
        yield "The speculative draft's weights and cache are not counted."
    if args.enable_lora:
        yield "LoRA adapters are not counted."
    if model.config.is_multimodal_model:
        yield "The encoders' activations and cache are not counted."
    if args.disable_hybrid_kv_cache_manager and len(memory.cost.layers) > 1:
        yield "Without the hybrid KV cache manager, chains take more than is counted."


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"
