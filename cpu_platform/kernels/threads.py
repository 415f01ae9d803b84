"""Keeps numba's thread count in step with torch's."""

import threading

import numba
import torch

_last = threading.local()


def match_torch_threads() -> int:
    """Call before a parallel kernel: each microbatch's thread has a count of its own."""
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if threads != getattr(_last, "threads", None):  # setting it costs as much as a small product
        numba.set_num_threads(threads)
        _last.threads = threads
    return threads
