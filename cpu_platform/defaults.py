"""Settings that suit a CPU. vLLM applies them again in each process, so all are idempotent."""

import os

from vllm.config import CompilationMode, VllmConfig
from vllm.distributed.utils import get_pp_indices
from vllm.logger import init_logger
from vllm.utils.math_utils import round_up
from vllm.utils.mem_constants import GiB_bytes

from cpu_platform.patches.latent_attention import uncompress_latent_attention
from ubatch.config import COUNT_KEY, Microbatching

logger = init_logger(f"vllm.{__name__}")

DEFAULT_CONTEXT = 8192
"""Caps the default `max_model_len`: a 1B model's full KV cache can be larger than its weights."""
DEFAULT_KV_CACHE_BYTES = 2 * GiB_bytes
"""The default size of the KV cache, divided among the workers of one engine."""
DEFAULT_BLOCK_SIZE = 16
"""Small, since a prefix hit recomputes the last partial block, and prefill is slow on a CPU."""
RANKS_KEY = "cpu_ranks"
"""Where `additional_config` keeps the number of workers that share the host's cores and memory."""


def apply_defaults(config: VllmConfig) -> None:
    parallel = config.parallel_config
    if parallel.worker_cls == "auto":
        parallel.worker_cls = "cpu_platform.worker.TorchCpuWorker"
    config.scheduler_config.async_scheduling = False
    config.kernel_config.enable_jit_warmup = False
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.custom_ops = ["none"]  # every layer's plain torch version
    if not config.cache_config.user_specified_block_size:
        config.cache_config.block_size = DEFAULT_BLOCK_SIZE

    # Save the count now: with a dense model, vLLM later tells each core that it is the only rank.
    _remember(config, RANKS_KEY, parallel.data_parallel_size * parallel.world_size)
    _carry_microbatch_count(config)
    if config.model_config is not None:
        uncompress_latent_attention(config.model_config)
        _limit_context(config)
        _size_kv_cache(config)

    # OpenMP does not survive a fork, and vLLM's CPU pinning needs a NUMA node for each rank.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    # By default OpenMP spins for milliseconds after each op. If any other process wants a core,
    # a spinning thread starves the thread that it waits for, and steps get many times slower.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def _remember(config: VllmConfig, key: str, value: int) -> None:
    # A new dict, since the old one still belongs to the caller's engine arguments.
    config.additional_config = {key: value} | config.additional_config


def _carry_microbatch_count(config: VllmConfig) -> None:
    """Move the count out of the parallel config, where vLLM would refuse it on a CPU."""
    parallel = config.parallel_config
    if parallel.use_ubatching:
        _remember(config, COUNT_KEY, Microbatching.from_vllm_config(config).count)
        parallel.ubatch_size, parallel.enable_dbo = 0, False


def _limit_context(config: VllmConfig) -> None:
    model = config.model_config
    if model.original_max_model_len is None and model.max_model_len > DEFAULT_CONTEXT:
        logger.info("On a CPU, max_model_len defaults to %d. Set it for more.", DEFAULT_CONTEXT)
        model.max_model_len = DEFAULT_CONTEXT


def _size_kv_cache(config: VllmConfig) -> None:
    cache, model, parallel = config.cache_config, config.model_config, config.parallel_config
    if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
        cache.kv_cache_memory_bytes = int(gibibytes) * GiB_bytes
    if cache.kv_cache_memory_bytes is not None:
        return
    stages, layers = parallel.pipeline_parallel_size, model.get_total_num_hidden_layers()
    most_layers = max(len(range(*get_pp_indices(layers, i, stages))) for i in range(stages))
    heads = most_layers * model.get_num_kv_heads(parallel)
    token_bytes = 2 * heads * model.get_head_size() * model.dtype.itemsize
    block = cache.block_size
    # Spare blocks: vLLM keeps a null block, and a sliding window can straddle one more.
    one_context = (round_up(model.max_model_len, block) + 2 * block) * token_bytes
    share = DEFAULT_KV_CACHE_BYTES // config.additional_config[RANKS_KEY]
    size = min(share, one_context * config.scheduler_config.max_num_seqs)
    fit_context_to_cache = model.original_max_model_len == -1
    cache.kv_cache_memory_bytes = size if fit_context_to_cache else max(size, one_context)
