"""Ranks of several pods on one volume. Each `boot` has the environment of a new pod."""

import errno
import fcntl
import os
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest

from deployments.engine import compile_cache


@pytest.fixture
def boot(tmp_path, monkeypatch):
    @contextmanager
    def boot(rank=0):
        monkeypatch.setattr(os, "environ", {"VLLM_CACHE_ROOT": str(tmp_path)})
        with compile_cache.reserved([0], rank):
            yield Path(os.environ["VLLM_CACHE_ROOT"])

    return boot


def test_pods_that_boot_together_never_share_a_folder_and_a_later_one_finds_the_first(boot):
    with boot() as first, boot() as second, boot() as third:
        assert len({first, second, third}) == 3
    with boot() as later:
        assert later == first


def test_a_rank_finds_its_own_folder_whichever_node_boots_first(boot):
    with boot(rank=0) as low, boot(rank=8) as high:
        pass
    with boot(rank=8) as high_again, boot(rank=0) as low_again:
        assert (low_again, high_again) == (low, high)


def test_the_kernels_of_triton_and_flashinfer_go_there_too(boot):
    with boot() as folder:
        for variable in ("TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"):
            assert Path(os.environ[variable]).parent == folder


def test_an_index_that_a_killed_pod_left_half_written_is_removed(boot):
    with boot() as folder:
        indexes = {}
        for key, text in {"whole": "{(1, 0): 'a'}", "torn": "{(1, 0): 'a", "empty": ""}.items():
            path = folder / "torch_compile_cache" / key / "rank_0_0/backbone/vllm_compile_cache.py"
            path.parent.mkdir(parents=True)
            path.write_text(text)
            indexes[key] = path
    with boot():
        assert [key for key, path in indexes.items() if path.exists()] == ["whole"]


def test_on_a_volume_with_no_locks_each_pod_has_its_own_folder(boot, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with boot() as folder:
        assert folder.name.endswith(socket.gethostname())
