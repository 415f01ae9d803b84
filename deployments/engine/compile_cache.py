"""Let the ranks of several nodes keep their compile caches on one volume.

vLLM writes parts of its cache in place while it boots, so one rank at a time boots in a folder. The
next finds it warm. A rank that finds it taken uses a spare one: to wait could deadlock two groups,
as each needs all of its ranks in order to boot. What is compiled after the boot is written safely.
"""

import ast
import fcntl
import itertools
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from vllm import envs

from deployments.engine import boot

_OTHER_CACHES = {"TRITON_CACHE_DIR": "triton", "FLASHINFER_WORKSPACE_BASE": "flashinfer"}
_INDEXES = "torch_compile_cache/*/rank_*/*/vllm_compile_cache.py"


@contextmanager
def reserved(device_ids: list[int | str], rank: int) -> Iterator[None]:
    """Choose the cache of the engine that this process starts, and keep other boots out of it."""
    is_placed_by_user = envs.is_set("VLLM_CACHE_ROOT")
    boot.prepare_gpu_process(device_ids)
    with ExitStack() as locks:
        # Each node of a group has a GPU 0, and vLLM compiles anew for each rank.
        folder = _first_free(envs.VLLM_CACHE_ROOT + (f"-rank-{rank}" if rank else ""), locks)
        _remove_torn_indexes(folder)
        os.environ["VLLM_CACHE_ROOT"] = str(folder)
        for variable, name in _OTHER_CACHES.items() if is_placed_by_user else ():
            os.environ.setdefault(variable, str(folder / name))
        yield


def _first_free(name: str, locks: ExitStack) -> Path:
    for spare in itertools.count():
        folder = Path(f"{name}.{spare}" if spare else name)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = locks.enter_context((folder / "boot.lock").open("a"))
        except OSError:  # It is read-only, so nobody writes to it.
            break
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        except OSError:  # This file system has no locks.
            return Path(f"{name}.{socket.gethostname()}")
        break
    return folder


def _remove_torn_indexes(folder: Path) -> None:
    """A pod that was killed as it wrote one would otherwise fail every later boot."""
    for index in folder.glob(_INDEXES):
        try:
            ast.literal_eval(index.read_text(errors="replace"))
        except (SyntaxError, ValueError):
            index.unlink()
