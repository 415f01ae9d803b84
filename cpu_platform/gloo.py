"""vLLM makes over a dozen process groups. gloo gives each a thread, which polls even when idle."""

from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any
from unittest.mock import patch

from torch.distributed import HashStore, ProcessGroupGloo, Store, distributed_c10d


def groups_share_a_thread() -> AbstractContextManager[Any]:
    """For the groups made in the block. A patch, since `new_group` takes no options for gloo."""
    # Unlike `create_default_device`, a group obeys GLOO_SOCKET_IFNAME.
    usual = ProcessGroupGloo(HashStore(), 0, 1).options
    devices, threads = usual._devices, usual._threads

    def create(store: Store, rank: int, size: int, timeout: timedelta, **_: Any) -> Any:
        options = ProcessGroupGloo._Options()
        options._devices, options._threads, options._timeout = devices, threads, timeout
        return ProcessGroupGloo(store, rank, size, options)

    return patch.object(distributed_c10d, "ProcessGroupGloo", create)
