"""Compiles the kernels, or loads them from numba's cache, before a request has to wait for it."""

import numpy as np

from cpu_platform.kernels.attention import attend_single_queries
from cpu_platform.kernels.norm import normalise_rows
from cpu_platform.kernels.panels import multiply_panels
from cpu_platform.kernels.product import multiply_groups
from cpu_platform.kernels.threads import match_torch_threads


def compile_kernels() -> None:
    def floats(dimensions: int) -> np.ndarray:
        return np.ones((4,) * dimensions, np.float32)

    threads, none = match_torch_threads(), np.empty(0, np.int64)
    attend_single_queries(floats(3), floats(4), none, none, none, 1.0, floats(3))
    multiply_groups(floats(2), floats(3), none.reshape(0, 3), floats(2), threads)
    multiply_panels(floats(2), floats(2)[:0], floats(2))
    for dimensions in (2, 3):
        normalise_rows(floats(dimensions), floats(1), 1.0)
