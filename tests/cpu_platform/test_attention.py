"""Paged, tiled attention equals the textbook formula, however a step is made up or cut."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cpu_platform.attention import tiles
from cpu_platform.attention.backend import TorchAttention
from ubatch.steps import even_slices

HEADS, KV_HEADS, SIZE, BLOCK, BLOCKS_EACH, SCALE = 4, 2, 8, 4, 12, 0.3


def attention(window=None, **changes):
    options = {
        "alibi_slopes": None,
        "sliding_window": window,
        "kv_cache_dtype": "auto",
        "logits_soft_cap": None,
        "attn_type": "decoder",
        "kv_sharing_target_layer_name": None,
    }
    impl = object.__new__(TorchAttention)  # vLLM's `__new__` wants process groups
    impl.__init__(HEADS, SIZE, SCALE, KV_HEADS, **options | changes)
    return impl


def textbook(query, key, value, window):
    key, value = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (key, value))
    visible = torch.ones(len(query), len(query)).tril().triu(1 - (window or len(query)))
    scores = torch.einsum("qhd,khd->hqk", query, key) * SCALE + visible.log()
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), value)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    requests=st.lists(
        st.tuples(st.integers(0, 24), st.just(1) | st.integers(1, 24)), min_size=1, max_size=6
    ),
    window=st.none() | st.integers(1, 20),
    microbatches=st.integers(1, 4),
)
@patch.multiple(tiles, MAX_QUERIES=8, MAX_KEYS=64)
def test_tiles_compute_causal_attention(requests, window, microbatches):
    torch.manual_seed(0)
    table = torch.randperm(len(requests) * BLOCKS_EACH).view(-1, BLOCKS_EACH).numpy()
    cache = torch.randn(table.size, KV_HEADS, BLOCK, 2 * SIZE)  # stale data that must not show
    inputs, expected = [], []
    for row, (cached, new) in enumerate(requests):
        query, key, value = (
            torch.randn(cached + new, n, SIZE) for n in (HEADS, KV_HEADS, KV_HEADS)
        )
        for at in range(cached):
            cache[table[row, at // BLOCK], :, at % BLOCK] = torch.cat([key[at], value[at]], dim=-1)
        inputs.append((query[cached:], key[cached:], value[cached:]))
        expected.append(textbook(query, key, value, window)[cached:])

    rows = np.repeat(range(len(requests)), [new for _, new in requests])
    positions = np.concatenate([range(cached, cached + new) for cached, new in requests])
    slots = torch.from_numpy(table[rows, positions // BLOCK] * BLOCK + positions % BLOCK)
    batch = tiles.PagedBatch(rows, positions, slots, table, BLOCK, KV_HEADS, torch.float32)
    query, key, value = map(torch.cat, zip(*inputs, strict=True))
    output = torch.full_like(query, torch.nan)
    for part in even_slices(len(rows), min(microbatches, len(rows))):
        step = query[part], key[part], value[part], cache, batch[part], output[part]
        attention(window).forward(None, *step)
    torch.testing.assert_close(output, torch.cat(expected))


@pytest.mark.parametrize(
    ("variant", "named"),
    [
        ({"alibi_slopes": [0.5] * HEADS}, "ALiBi"),
        ({"logits_soft_cap": 30.0}, "soft cap"),
        ({"sinks": torch.zeros(HEADS)}, "sinks"),
        ({"attn_type": "encoder_only"}, "no causal mask"),
    ],
)
def test_other_kinds_of_attention_are_refused_by_name(variant, named):
    with pytest.raises(ValueError, match=named):
        attention(**variant)
