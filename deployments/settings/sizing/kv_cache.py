"""What one chain takes of a GPU's KV cache, by the rules of vLLM's cache managers."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from vllm.config import CacheConfig, ModelConfig, ParallelConfig
from vllm.model_executor.models import ModelRegistry
from vllm.utils.math_utils import cdiv, round_up
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

FULL, SLIDING, STATE = "full_attention", "sliding_attention", "linear_attention"
STATE_CHECKPOINT_TOKENS = 64
"""The alignment of FlashInfer's prefill kernel, of which a hybrid model's block is a multiple."""

_OTHER_NAMES = {"attention": FULL, "mamba": STATE}
_WITHOUT_CACHE = ("mlp", "moe")
_NEARLY_EQUAL = 1.5


@dataclass(frozen=True)
class RankConfig:
    """The parts of a `VllmConfig` that can be built with no GPU, under the same names."""

    model_config: ModelConfig
    parallel_config: ParallelConfig
    cache_config: CacheConfig
    speculative_config: None = None
    num_speculative_tokens: int = 0
    quant_config: None = None


def layer_kinds(model: ModelConfig) -> list[str]:
    text = model.hf_text_config
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None)
    alike = [SLIDING if model.get_sliding_window() else FULL] * model.get_total_num_hidden_layers()
    return [_OTHER_NAMES.get(kind, kind) for kind in kinds or alike]


def attention_spec(config: Any) -> AttentionSpec:
    """A block of one attention layer on one GPU. `config` is a `RankConfig` or a `VllmConfig`."""
    model, cache = config.model_config, config.cache_config
    return AttentionSpec(
        block_size=cache.block_size,
        num_kv_heads=model.get_num_kv_heads(config.parallel_config),
        # Latent attention keeps one vector for a token, where others keep a key and a value.
        head_size=model.get_head_size() // (2 if model.use_mla else 1),
        dtype=kv_cache_dtype_str_to_dtype(cache.cache_dtype, model),
    )


def state_layout(config: Any) -> tuple[Any, Any]:
    """The shapes and the dtypes of what a hybrid model's state layer keeps for a chain."""
    model = config.model_config
    model_class: Any = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)[0]
    shapes = model_class.get_mamba_state_shape_from_config(config)
    return shapes, model_class.get_mamba_state_dtype_from_config(config)


def caveats(config: RankConfig) -> list[str]:
    """What `ChainCost` does not know about this cache."""
    model, dtype = config.model_config, config.cache_config.cache_dtype
    kinds = set(layer_kinds(model))
    unknown = sorted(kinds - {FULL, SLIDING, STATE, *_WITHOUT_CACHE})
    found = [f"Layers of type {kind} are counted as full attention." for kind in unknown]
    if model.is_hybrid and STATE not in kinds:
        found.append("The states of this hybrid model are not counted.")
    if hasattr(model.hf_text_config, "index_topk"):
        found.append("The index of sparse attention is not counted.")
    if dtype not in ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"):
        found.append(f"The packing and the scales of a {dtype} cache are not counted.")
    return found


@dataclass(frozen=True)
class ChainCost:
    layers: dict[str, int]
    """How many of each kind the GPU holds, with those that vLLM adds as padding."""
    block_tokens: int
    block_bytes: int
    """Of one layer."""
    window: int
    context_shards: int
    caches_prefixes: bool

    @classmethod
    def of(cls, config: RankConfig, layers: range) -> Self:
        model, cache, spec = config.model_config, config.cache_config, attention_spec(config)
        kinds = [
            k for k in layer_kinds(model)[layers.start : layers.stop] if k not in _WITHOUT_CACHE
        ]
        known = (SLIDING, STATE) if model.get_sliding_window() else (STATE,)
        counts = Counter(kind if kind in known else FULL for kind in kinds)
        block, token_bytes = spec.block_size, spec.page_size_bytes // spec.block_size
        if counts[STATE]:  # A block of attention grows until it is as large as one state.
            try:
                shapes, dtypes = state_layout(config)
            except AttributeError:  # This model reads more than a `RankConfig` has.
                raise ValueError(
                    f"vLLM sizes {model.architecture}'s state only on a GPU."
                ) from None
            state = MambaSpec(block_size=1, shapes=shapes, dtypes=dtypes).page_size_bytes
            step = STATE_CHECKPOINT_TOKENS if cache.enable_prefix_caching else block
            block = max(block, round_up(cdiv(state, max(1, token_bytes)), step))
        # vLLM shares blocks among equal groups of layers, and pads the last group of each kind.
        least, most = min(counts.values(), default=1), max(counts.values(), default=1)
        group = most if most < _NEARLY_EQUAL * least else least
        return cls(
            {kind: round_up(count, group) for kind, count in counts.items()},
            block,
            block * token_bytes,
            model.get_sliding_window() or 0,
            config.parallel_config.decode_context_parallel_size,
            cache.enable_prefix_caching,
        )

    def bytes_for(self, tokens: int, prefilling: int = 0) -> int:
        """For a chain that decodes, or one that has `prefilling` tokens in unfinished steps."""
        reach = min(tokens, self.window - 1 + max(1, prefilling))
        blocks = {
            FULL: cdiv(cdiv(tokens, self.context_shards), self.block_tokens),
            SLIDING: cdiv(reach, self.block_tokens) + 1,
            STATE: 2 + bool(prefilling) if self.caches_prefixes else 1,
        }
        return self.block_bytes * sum(blocks[kind] * count for kind, count in self.layers.items())
