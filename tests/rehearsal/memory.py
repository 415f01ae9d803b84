"""How a model fills a pretended GPU, so that vLLM sizes its KV cache as on a real one."""

from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.platforms import current_platform
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager

from deployments.settings.model_shape import ModelShape
from deployments.settings.sizing import kv_cache

# A guess at activations, CUDA graphs and the weights that `ModelShape` leaves out.
_OVERHEAD_BYTES = 3 * 2**30


class _StateLayer(MambaBase):
    """A linear-attention layer of Qwen3.5 on Hopper, as far as the KV cache sees it."""

    mamba_type = MambaAttentionBackendEnum.GDN_ATTN
    requires_grid_checkpoint_alignment = True

    def __init__(self, config):
        self._shapes, self._dtypes = kv_cache.state_layout(config)

    def get_state_shape(self):
        return self._shapes

    def get_state_dtype(self):
        return self._dtypes

    def get_cache_checkpoint_alignment(self):
        return kv_cache.STATE_CHECKPOINT_TOKENS


def add_state_layers(config):
    """As loading a hybrid model does: register its state layers, and size blocks to hold one."""
    if config.model_config.is_hybrid:
        layer = _StateLayer(config)
        for name, kind in _layer_types(config).items():
            if kind == kv_cache.STATE:
                config.compilation_config.static_forward_context[name] = layer
        current_platform._align_hybrid_block_size(config, FlashAttentionBackend)


def kv_cache_layers(config):
    model, spec = config.model_config, kv_cache.attention_spec(config)

    def layer(name, kind):
        if kind == kv_cache.STATE:
            return config.compilation_config.static_forward_context[name].get_kv_cache_config(
                config
            )
        if kind == kv_cache.SLIDING:
            return SlidingWindowManager.layer_config(
                spec, sliding_window=model.get_sliding_window()
            )
        return FullAttentionManager.layer_config(spec)

    return {name: layer(name, kind) for name, kind in _layer_types(config).items()}


def window_of(layer):
    """How many tokens back an attention layer reads. None if it reads them all."""
    return getattr(layer.manager_config.params, "sliding_window", None)


def _layer_types(config):
    model = config.model_config
    layers = range(*model.get_layers_start_end_indices(config.parallel_config))
    kinds = kv_cache.layer_kinds(model)
    return {f"model.layers.{i}.attn": kinds[i] for i in layers}


def bytes_for_kv_cache(config):
    if given := config.cache_config.kv_cache_memory_bytes:
        return given
    model, parallel = config.model_config, config.parallel_config
    shape = ModelShape.of(model.hf_text_config)
    weights = shape.bytes_per_rank(parallel.data_parallel_size, model.dtype.itemsize)
    share = config.cache_config.resolved_gpu_memory_utilization
    usable = current_platform.get_device_total_memory() * share
    return int(usable - weights / parallel.world_size - _OVERHEAD_BYTES)


def kv_cache_tokens(config):
    """Roughly, as if every layer kept every token."""
    add_state_layers(config)
    block_bytes = sum(layer.spec.page_size_bytes for layer in kv_cache_layers(config).values())
    return bytes_for_kv_cache(config) // block_bytes * config.cache_config.block_size
