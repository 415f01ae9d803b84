"""A matrix product for any number of rows, with the weight repacked once into panels.

A panel holds the weights of `LANES` outputs, in the order in which the kernel reads them.

At a few dozen rows, reading the weights takes as long as the arithmetic. BLAS does one and then
the other. This fetches the next panel of the weight while it multiplies by the present one.
"""

import numba
import numpy as np

from cpu_platform.kernels.vectors import LANES, add_scaled, load, prefetch, store, zeros

_TILE_ROWS = 6
"""Input rows multiplied at once. Their running sums and the operands just fill AVX2's registers."""


def lay_out(weight: np.ndarray) -> np.ndarray:
    """[outputs, inputs] to [panels, inputs * LANES]. The outputs must be a multiple of `LANES`."""
    by_panel = weight.reshape(-1, LANES, weight.shape[1]).transpose(0, 2, 1)
    return np.ascontiguousarray(by_panel).reshape(len(by_panel), -1)


@numba.njit(parallel=True, nogil=True, cache=True)
def multiply_panels(x: np.ndarray, panels: np.ndarray, out: np.ndarray) -> None:
    """out = x @ weight.T, where `panels` is `lay_out(weight)` and all are contiguous."""
    inputs, last = x.shape[1], len(x) - 1
    tiles = last // _TILE_ROWS + 1
    stride = (LANES + tiles - 1) // max(tiles, 1)  # Each tile prefetches part of the next panel.
    for index in numba.prange(len(panels)):
        panel, column = panels[index], index * LANES
        for tile in range(tiles):
            # A short last tile repeats its last row.
            a = tile * _TILE_ROWS
            b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
            e, f = min(a + 4, last), min(a + 5, last)
            ahead = len(panel) + tile * inputs * stride
            sum_a = sum_b = sum_c = sum_d = sum_e = sum_f = zeros()
            for k in range(inputs):
                prefetch(panel, ahead + k * stride)
                weights = load(panel, k * LANES)
                sum_a = add_scaled(sum_a, x[a, k], weights)
                sum_b = add_scaled(sum_b, x[b, k], weights)
                sum_c = add_scaled(sum_c, x[c, k], weights)
                sum_d = add_scaled(sum_d, x[d, k], weights)
                sum_e = add_scaled(sum_e, x[e, k], weights)
                sum_f = add_scaled(sum_f, x[f, k], weights)
            store(out[a], column, sum_a)
            store(out[b], column, sum_b)
            store(out[c], column, sum_c)
            store(out[d], column, sum_d)
            store(out[e], column, sum_e)
            store(out[f], column, sum_f)
