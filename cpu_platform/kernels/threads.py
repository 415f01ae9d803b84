"""Lets numba and torch share OpenMP's threads."""

import functools
import threading

import numba
import torch

_last = threading.local()


def match_torch_threads() -> int:
    """Set numba's thread count to torch's, and return it.

    Call this before each parallel kernel: the count is thread-local, and each microbatch runs on
    a thread of its own.
    """
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if threads != getattr(_last, "threads", None):  # setting it costs as much as a small product
        _start_numba()
        numba.set_num_threads(threads)
        _last.threads = threads
    return threads


@functools.cache
def _start_numba() -> None:
    """Start numba on a throwaway thread, as it turns on nested OpenMP for the one that starts it.

    With nesting, BLAS makes new threads for every small product inside torch's attention, which
    then takes hundreds of times as long.
    """
    starter = threading.Thread(target=numba.get_num_threads)
    starter.start()
    starter.join()
