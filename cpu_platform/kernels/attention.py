"""Attention for single queries, straight from the paged cache, with no gathered copy."""

import numba
import numpy as np


@numba.njit(fastmath=True)
def _attend(
    queries: np.ndarray, entries: np.ndarray, seen: np.ndarray, scale: float, result: np.ndarray
) -> None:
    """The query heads that share one KV head, over the `seen` rows of `entries`."""
    heads, size = queries.shape
    weights = np.empty((heads, len(seen)), np.float32)
    for at in range(len(seen)):
        key = entries[seen[at], :size]
        for head in range(heads):
            score = np.float32(0)
            for i in range(size):
                score += queries[head, i] * key[i]
            weights[head, at] = score * scale

    for row in weights:
        highest, total = row.max(), np.float32(0)
        for i in range(len(row)):
            row[i] = np.exp(row[i] - highest)
            total += row[i]
        for i in range(len(row)):
            row[i] /= total

    result[:] = 0
    for at in range(len(seen)):
        value = entries[seen[at], size:]
        for head in range(heads):
            weight = weights[head, at]
            for i in range(size):
                result[head, i] += weight * value[i]


@numba.njit(fastmath=True, parallel=True, nogil=True, cache=True)
def attend_single_queries(
    query: np.ndarray,
    cache: np.ndarray,
    tokens: np.ndarray,
    bounds: np.ndarray,
    seen: np.ndarray,
    scale: float,
    out: np.ndarray,
) -> None:
    """Compute attention for the queries at `tokens`, and write it to `out`.

    The cache is read as a table with one row for each key and value. For its first KV head, the
    `i`th token attends to the rows `seen[bounds[i] : bounds[i + 1]]`. The rows of each further
    KV head lie `block_size` later.
    """
    _, kv_heads, block_size, width = cache.shape
    entries = cache.reshape(-1, width)
    sharing = query.shape[1] // kv_heads
    # Tasks are ordered by head and then by token, so each thread gets requests of every length.
    for task in numba.prange(kv_heads * len(tokens)):
        kv_head, i = divmod(np.int64(task), len(tokens))
        first, stop = kv_head * sharing, (kv_head + 1) * sharing
        queries, result = query[tokens[i]][first:stop], out[tokens[i]][first:stop]
        rows = seen[bounds[i] : bounds[i + 1]]
        _attend(queries, entries[kv_head * block_size :], rows, scale, result)
