"""Start a probe or a continuation from the very token where it leaves its parent.

vLLM's prefix cache hands out whole blocks, so each would compute up to a block of its parent's
tokens again. vLLM can also copy a block that a hit ends in, which it does for hybrid models alone.
We lengthen the hit with the parent's own blocks, and vLLM then copies the last one.
"""

import operator
from itertools import chain, takewhile
from typing import NamedTuple

from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.request import Request


class Hit(NamedTuple):
    """The part of a prompt that needs no computing."""

    blocks: KVCacheBlocks
    tokens: int


class ParentCache:
    def __init__(self, manager: KVCacheManager, is_sharded: bool) -> None:
        """`is_sharded` says whether context parallelism spreads a block's tokens over GPUs."""
        self._manager, self._pool = manager, manager.block_pool
        self._groups = manager.coordinator.single_type_managers
        # A Mamba state, or an entry that packs several tokens, cannot be wound back to a token.
        self._can_copy = not is_sharded and all(
            group.manager_cls in (FullAttentionManager, SlidingWindowManager)
            and group.prefix_cacheable
            and not group.prefix_replay_tokens
            and all(spec.tokens_per_state == 1 for spec in group.distinct_specs)
            for group in manager.kv_cache_config.kv_cache_groups
        )

    def lengthen(self, hit: Hit, child: Request, parent: Request) -> Hit:
        """Add to `hit`, the prefix cache's answer for `child`, what only `parent` holds."""
        if not (self._can_copy and self._manager.prefix_cache_lookup_enabled(child)):
            return hit
        shared = self._shared_tokens(child, parent, hit.tokens)
        if shared <= hit.tokens:
            return hit
        tables = []
        for group, found in zip(self._groups, hit.blocks.blocks, strict=True):
            own = group.req_to_blocks[parent.request_id]
            table = [*found, *own[len(found) : cdiv(shared, group.block_size)]]
            first_read = max(len(found), group.get_num_skipped_tokens(shared) // group.block_size)
            if any(block.is_null for block in table[first_read:]):
                return hit  # The parent's sliding window has moved on.
            tables.append(table)
        return Hit(self._manager.create_kv_cache_blocks(tuple(tables)), shared)

    def hold(self, hit: Hit) -> None:
        """Keep other requests from taking these blocks, until `release`."""
        self._pool.touch(_blocks_of(hit))

    def release(self, hit: Hit) -> None:
        self._pool.free_blocks(reversed(_blocks_of(hit)))

    def _shared_tokens(self, child: Request, parent: Request, cached: int) -> int:
        """How many leading tokens of `child` the parent has computed. 0 if too few to matter."""
        hashes = cached // self._pool.hash_block_size
        last = slice(max(0, hashes - 1), hashes)
        if child.block_hashes[last] != parent.block_hashes[last]:
            return 0
        matches = map(operator.eq, child.all_token_ids[cached:], parent.all_token_ids[cached:])
        same = cached + sum(takewhile(bool, matches))
        # An image in the prompt cannot be cut at just any token.
        media_ends = (f.mm_position.offset + f.mm_position.length for f in parent.mm_features)
        if min(same, parent.num_computed_tokens) < max(media_ends, default=0):
            return 0
        return min(
            same - self._pool.num_hash_lookahead_tokens,  # A drafter's entry reads the next tokens.
            parent.num_computed_tokens - parent.num_in_flight_tokens,
            child.get_max_cache_hit_length(),
        )


def _blocks_of(hit: Hit) -> list[KVCacheBlock]:
    return list(chain.from_iterable(hit.blocks.blocks))
