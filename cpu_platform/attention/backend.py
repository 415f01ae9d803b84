"""The attention backend. A layer's cache is [blocks, kv_heads, block_size, key then value]."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from cpu_platform.attention.tiles import PagedBatch, Tile
from cpu_platform.kernels.attention import attend_single_queries
from cpu_platform.kernels.threads import match_torch_threads
from cpu_platform.ops.batch import rows_and_offsets
from cpu_platform.refusals import refusal


class TorchAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for any backend that is not its own

    @staticmethod
    def get_impl_cls() -> type["TorchAttention"]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type["PagedBatchBuilder"]:
        return PagedBatchBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)


class PagedBatchBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PagedBatch:
        step, spec = common_attn_metadata, self.kv_cache_spec
        rows, offsets = rows_and_offsets(step.query_start_loc)
        already_cached = step.seq_lens - step.query_start_loc.diff()
        return PagedBatch(
            rows=rows.numpy(),
            positions=(already_cached[rows] + offsets).numpy(),
            slots=step.slot_mapping,
            block_table=step.block_table_tensor.numpy(),
            block_size=spec.block_size,
            kv_heads=spec.num_kv_heads,
            dtype=spec.dtype,
        )


class TorchAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **extras: Any,
    ) -> None:
        variants = {"ALiBi": alibi_slopes, "a logit soft cap": logits_soft_cap or None, **extras}
        if attn_type != AttentionType.DECODER:
            variants["no causal mask"] = True
        if used := [name for name, value in variants.items() if value is not None]:
            raise refusal(*(f"a model whose attention has {name}" for name in used))
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.sliding_window, self.kv_cache_dtype = scale, sliding_window, kv_cache_dtype
        self._owns_cache = kv_sharing_target_layer_name is None

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: PagedBatch,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if self._owns_cache:
            blocks, offsets = attn_metadata.destinations
            kv_cache[blocks, :, offsets] = torch.cat([key, value], dim=-1)
        singles, tiles = attn_metadata.plan(self.sliding_window)
        if singles is not None:
            arrays = query.contiguous().numpy(), kv_cache.numpy()
            match_torch_threads()
            attend_single_queries(*arrays, *singles, float(self.scale), output.numpy())
        for tile in tiles:
            output.index_copy_(0, tile.tokens, self._attend(query, kv_cache, tile))
        return output

    def _attend(self, query: Tensor, kv_cache: Tensor, tile: Tile) -> Tensor:
        rows, _, queries, keys = tile.mask.shape
        pages = kv_cache.view(-1, *kv_cache.shape[2:]).index_select(0, tile.pages)
        key, value = pages.view(rows, self.num_kv_heads, keys, -1).chunk(2, dim=-1)
        query = query.index_select(0, tile.tokens).view(rows, queries, self.num_heads, -1)
        result = scaled_dot_product_attention(
            query.transpose(1, 2), key, value, tile.mask, scale=self.scale, enable_gqa=True
        )
        return result.transpose(1, 2).reshape(rows * queries, self.num_heads, -1)
