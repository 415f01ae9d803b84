"""A matrix product for few rows.

A decode step multiplies a handful of rows by every weight, so its cost is reading the weights.
BLAS first copies them into panels; this reads them once, in place.
"""

import numba
import numpy as np

Four = tuple[np.float32, np.float32, np.float32, np.float32]


@numba.njit(fastmath=True, inline="always")
def _add_scaled(sums: Four, x: np.float32, w: Four) -> Four:
    return sums[0] + x * w[0], sums[1] + x * w[1], sums[2] + x * w[2], sums[3] + x * w[3]


@numba.njit(fastmath=True, inline="always")
def _four_columns(x: np.ndarray, weight: np.ndarray, strip: int, out: np.ndarray) -> None:
    """Two rows at a time: eight running sums and their operands fit in AVX2's registers."""
    # The four columns are a quarter of the weight apart, so that consecutive strips read memory as
    # four sequential streams.
    quarter, last = (len(weight) + 3) // 4, len(weight) - 1
    columns = (
        strip,
        min(strip + quarter, last),
        min(strip + 2 * quarter, last),
        min(strip + 3 * quarter, last),
    )
    w0, w1, w2, w3 = weight[columns[0]], weight[columns[1]], weight[columns[2]], weight[columns[3]]
    zero = np.float32(0)
    for i in range(0, len(x), 2):
        j = min(i + 1, len(x) - 1)  # an odd last row pairs with itself
        x_i, x_j = x[i], x[j]
        sums_i = sums_j = (zero, zero, zero, zero)
        for k in range(len(x_i)):
            w = w0[k], w1[k], w2[k], w3[k]
            sums_i, sums_j = _add_scaled(sums_i, x_i[k], w), _add_scaled(sums_j, x_j[k], w)
        for c in range(4):
            out[i, columns[c]], out[j, columns[c]] = sums_i[c], sums_j[c]


@numba.njit(fastmath=True, parallel=True, nogil=True, cache=True)
def multiply_groups(
    x: np.ndarray, weights: np.ndarray, groups: np.ndarray, out: np.ndarray, threads: int
) -> None:
    """For each (index, start, stop) in `groups`: out[start:stop] = x[start:stop] @ weights[index].T

    Contiguous arrays get the vectorised loop.
    """
    strips = (out.shape[1] + 3) // 4
    for thread in numba.prange(threads):
        for group in range(len(groups)):
            index, start, stop = groups[group, 0], groups[group, 1], groups[group, 2]
            rows, weight, result = x[start:stop], weights[index], out[start:stop]
            for strip in range(strips * thread // threads, strips * (thread + 1) // threads):
                _four_columns(rows, weight, strip, result)
