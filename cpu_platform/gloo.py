"""Makes gloo's process groups share one polling thread.

vLLM creates over a dozen groups. By default each gets a thread, which polls even when idle.
"""

from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any
from unittest.mock import patch

from torch.distributed import HashStore, ProcessGroupGloo, Store, distributed_c10d


def groups_share_a_thread() -> AbstractContextManager[Any]:
    """Applies to groups made in the block. It is a patch, as `new_group` takes no gloo options."""
    # Take the device from a throwaway group: `create_default_device` ignores GLOO_SOCKET_IFNAME.
    usual = ProcessGroupGloo(HashStore(), 0, 1).options
    devices, threads = usual._devices, usual._threads

    def create(store: Store, rank: int, size: int, timeout: timedelta, **_: Any) -> Any:
        options = ProcessGroupGloo._Options()
        options._devices, options._threads, options._timeout = devices, threads, timeout
        return ProcessGroupGloo(store, rank, size, options)

    return patch.object(distributed_c10d, "ProcessGroupGloo", create)
