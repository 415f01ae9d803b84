"""Copies of adapters on a node's own disk, each in a folder named by the hash of its files.

A worker keeps only `max_cpu_loras` adapters, and reads any other from its path in the middle of a
step. If those files had changed, a stream would change its weights, and if they were gone, the core
would die. vLLM's prefix cache also tells two versions of a name apart only by their paths.

The replicas of a node share the copies. Each holds a shared lock on those that it needs, so one
that crashes leaves its copies for its replacement, until some replica next clears up.
"""

import asyncio
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vllm.lora.utils import get_adapter_absolute_path

from deployments.controller.adapters.service import Adapter

_FILES = "adapter_*"
"""All that vLLM reads. A training checkpoint's other files can be far larger."""


class FilesChanged(Exception):
    pass


class AdapterFiles:
    """One replica's hold on its node's copies."""

    def __init__(self, root: Path | None = None) -> None:
        self._root = root or Path(tempfile.gettempdir(), f"thinkserve-adapters-{os.getuid()}")
        self._holds: dict[tuple[str, str], ExitStack] = {}

    async def copy_adapter(self, adapter: Adapter) -> Path:
        """The folder of its copy. Without a digest, that is of the files at its path now."""
        folder, hold = await asyncio.to_thread(self._take, adapter)
        if self._holds.setdefault((adapter.name, folder.name), hold) is not hold:
            hold.close()
        return folder

    async def release_adapter(self, adapter: Adapter) -> None:
        if hold := self._holds.pop((adapter.name, adapter.digest), None):
            hold.close()
            await asyncio.to_thread(self._clear_up)

    def close(self) -> None:
        if self._holds:
            while self._holds:
                self._holds.popitem()[1].close()
            self._clear_up()

    def _take(self, adapter: Adapter) -> tuple[Path, ExitStack]:
        with ExitStack() as hold:
            with self._alone():
                if adapter.digest and (folder := self._root / adapter.digest).is_dir():
                    hold.enter_context(_locked(folder, fcntl.LOCK_SH))
                    return folder, hold.pop_all()
                draft = Path(tempfile.mkdtemp(dir=self._root))
                hold.enter_context(_locked(draft, fcntl.LOCK_SH))
            try:
                folder = self._root / _copy(adapter, draft)
                if adapter.digest not in ("", folder.name):
                    raise FilesChanged(
                        f"The files at {adapter.path} are not those that were loaded."
                    )
                with self._alone():
                    if folder.is_dir():
                        hold.enter_context(_locked(folder, fcntl.LOCK_SH))
                    else:
                        draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            return folder, hold.pop_all()

    def _clear_up(self) -> None:
        """Delete the copies that no replica holds."""
        with self._alone():
            for folder in list(self._root.iterdir()):
                with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    # A part of a copy must never stand under its digest.
                    shutil.rmtree(folder.rename(tempfile.mkdtemp(dir=self._root)))

    @contextmanager
    def _alone(self) -> Iterator[None]:
        self._root.mkdir(0o700, exist_ok=True)
        if self._root.lstat().st_uid != os.getuid():
            raise PermissionError(f"{self._root} belongs to another user.")
        with _locked(self._root, fcntl.LOCK_EX):
            yield


def _copy(adapter: Adapter, folder: Path) -> str:
    """Returns the digest of the copy. A name on the Hub is downloaded first."""
    source = Path(get_adapter_absolute_path(adapter.path))
    if not source.is_dir():
        raise FileNotFoundError(adapter.path)
    digest = hashlib.sha256(bytes([adapter.is_3d_lora_weight]))
    for file in sorted(each for each in source.glob(_FILES) if each.is_file()):
        with shutil.copyfile(file, folder / file.name).open("rb") as copy:
            digest.update(os.fsencode(file.name) + hashlib.file_digest(copy, "sha256").digest())
    return digest.hexdigest()


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
