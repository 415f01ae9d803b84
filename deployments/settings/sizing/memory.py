"""How a rank fills its fullest GPU."""

import argparse
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple, Self

from vllm.config import CacheConfig, ModelConfig

from deployments.settings.sizing.kv_cache import ChainCost, RankConfig
from deployments.settings.sizing.nodes import GIB, Gpu
from deployments.settings.sizing.weights import Weights, layers_of_stage
from ubatch.config import Microbatching
from ubatch.gpu.config import LOW_LATENCY_BUDGET, uses_deep_ep
from ubatch.gpu.deepep_limits import LOW_LATENCY

# These are guesses. No GPU has been measured.
_CONTEXT_AND_GRAPHS_BYTES = 3 * GIB
_HIDDEN_STATES_PER_TOKEN = 16
"""A step's activations, which peak in the MLP."""
_HIGH_THROUGHPUT_BUFFER_BYTES = 2 * GIB
DOUBT = 0.5
"""The share by which the working memory may be wrong, either way."""


class StepLimits(NamedTuple):
    seqs: int
    tokens: int

    @classmethod
    def of(cls, args: argparse.Namespace, gpu: Gpu) -> Self:
        """The given limits, or those that vLLM chooses when it sees this GPU."""
        seqs, tokens = 256, 2048
        if gpu.bytes >= 70 * GIB and "A100" not in gpu.name:
            seqs, tokens = 1024, 16384 if gpu.bytes >= 160 * GIB else 8192
        if _is_low_latency(args):
            tokens = LOW_LATENCY_BUDGET
        tokens = args.max_num_batched_tokens or max(tokens, args.max_num_seqs or 0)
        return cls(args.max_num_seqs or min(seqs, tokens), tokens)


@dataclass(frozen=True)
class GpuMemory:
    """In bytes."""

    usable: float
    weights: float
    working: float
    """CUDA itself, its graphs, activations and the buffers of the experts' all-to-all."""
    fixed_cache: int | None
    """The size of the KV cache, if an option sets it."""
    cost: ChainCost
    limits: StepLimits
    stage: int
    """Which of the pipeline's `stages` has this GPU."""
    stages: int

    @classmethod
    def of(cls, args: argparse.Namespace, config: RankConfig, weights: Weights, gpu: Gpu) -> Self:
        model, parallel = config.model_config, config.parallel_config
        limits = StepLimits.of(args, gpu)
        spare = (args.eplb_config.num_redundant_experts or 0) if args.enable_eplb else 0
        stages, count = [], parallel.pipeline_parallel_size
        for stage in range(count):
            held = weights.on_a_gpu(model, parallel, stage, spare) - args.cpu_offload_gb * GIB
            cost = ChainCost.of(config, layers_of_stage(model, parallel, stage))
            block = cost.block_bytes * min(cost.layers.values(), default=0)
            fixed = (args.num_gpu_blocks_override or 0) * block or args.kv_cache_memory_bytes
            usable = gpu.bytes * (1 if args.kv_cache_memory_bytes else _usable_share(args))
            working = _working_bytes(args, model, limits)
            stages.append(cls(usable, max(0, held), working, fixed, cost, limits, stage, count))
        return min(
            stages, key=lambda it: it.free() / max(1, it.cost.bytes_for(model.max_model_len))
        )

    def free(self, error: float = 0) -> float:
        """What is left for the KV cache, if the working memory is larger by the share `error`."""
        return self.usable - self.weights - self.working * (1 + error)

    def cache(self, error: float = 0) -> float:
        if self.fixed_cache:
            return self.fixed_cache if self.fixed_cache <= self.free(error) else 0
        return max(0, self.free(error))

    def chains(self, tokens: int, error: float = 0) -> int:
        """How many chains of this length a rank holds while they decode, if they share nothing."""
        return int(self.cache(error) // max(1, self.cost.bytes_for(tokens)))

    def needed_to_start(self, context: int) -> int:
        """vLLM starts only if it can prefill one request of the full context."""
        steps_in_flight = self.stages + 1
        return self.cost.bytes_for(context, steps_in_flight * self.limits.tokens)

    def longest_context(self, at_most: int, error: float = 0) -> int:
        return bisect_right(range(1, at_most + 1), self.cache(error), key=self.needed_to_start)


def _usable_share(args: argparse.Namespace) -> float:
    """By default vLLM grows the cache into all the memory that it measures as free."""
    is_fixed = args.enable_extensible_kv_cache is False
    default = CacheConfig.DEFAULT_GPU_MEMORY_UTILIZATION if is_fixed else 1
    return args.gpu_memory_utilization or default


def _working_bytes(args: argparse.Namespace, model: ModelConfig, limits: StepLimits) -> float:
    step = limits.tokens * model.get_hidden_size() * model.dtype.itemsize
    logits = limits.seqs * model.get_vocab_size() * 4
    total = _CONTEXT_AND_GRAPHS_BYTES + _HIDDEN_STATES_PER_TOKEN * step + logits
    microbatches = Microbatching.from_options(vars(args)).count
    if _is_low_latency(args):
        # Every expert has room for a whole step: to send and to receive in each of DeepEP's two
        # buffers, and once in each microbatch's workspace.
        return total + model.get_num_experts() * step * (4 + microbatches)
    if model.get_num_experts():  # A token is copied for each of its experts, or to every rank.
        total += 2 * step * max(args.data_parallel_size, model.get_num_experts_per_tok())
    return total + (_HIGH_THROUGHPUT_BUFFER_BYTES if uses_deep_ep(args) else 0)


def _is_low_latency(args: argparse.Namespace) -> bool:
    return uses_deep_ep(args) and args.all2all_backend == LOW_LATENCY
