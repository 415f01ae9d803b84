"""Keeps numba's thread count in step with torch's."""

import numba
import torch


def match_torch_threads() -> int:
    """Call before a parallel kernel: each microbatch's thread has a count of its own."""
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    return threads
