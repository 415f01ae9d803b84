"""Move a process's heap to huge pages.

Importing vLLM spreads Python's objects over 150,000 small pages. A request touches too many of them
for the TLB, and in a virtual machine each miss walks two page tables.
"""

import ctypes
import threading
from contextlib import suppress
from pathlib import Path

import psutil

_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MADV_COLLAPSE = 25  # Kernels before 6.1 refuse it, and nothing changes.
_HUGE_PAGE_BYTES = 2**21


def move_heap() -> threading.Thread:
    """Copy it in the background. Call this after the imports, and before a model is loaded."""
    thread = threading.Thread(target=_collapse_heap, name="huge-pages", daemon=True)
    thread.start()
    return thread


def _heap() -> list[range]:
    """Sparse mappings, such as stacks, are left out, as a huge page would fill their gaps."""
    with suppress(OSError, psutil.Error):  # A sandbox may hide either file.
        if "[never]" not in _POLICY.read_text():
            return [
                range(*(int(end, 16) for end in each.addr.split("-")))
                for each in psutil.Process().memory_maps(grouped=False)
                if each.path in ("[heap]", "[anon]")
                and each.anonymous >= max(each.size / 2, _HUGE_PAGE_BYTES)
            ]
    return []


def _collapse_heap() -> None:
    madvise = ctypes.CDLL(None).madvise
    for each in _heap():
        madvise(ctypes.c_void_p(each.start), ctypes.c_size_t(len(each)), _MADV_COLLAPSE)
