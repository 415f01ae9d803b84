"""RMS normalisation in one pass, where torch takes six calls."""

import numba
import numpy as np


@numba.njit(fastmath=True, nogil=True, cache=True)
def normalise_rows(x: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    rows = x.reshape(-1, len(weight))
    out = np.empty_like(rows)
    for row in range(len(rows)):
        squares = np.float32(0)
        for i in range(len(weight)):
            squares += rows[row, i] * rows[row, i]
        scale = np.float32((squares / len(weight) + epsilon) ** -0.5)
        for i in range(len(weight)):
            out[row, i] = rows[row, i] * scale * weight[i]
    return out.reshape(x.shape)
