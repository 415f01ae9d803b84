import subprocess
import sys

import pytest

from cpu_platform.gloo import groups_share_a_thread

NESTING_AFTER_A_START = """
import ctypes
import torch
from cpu_platform.kernels.warm_up import compile_kernels

compile_kernels()
print(ctypes.CDLL("libgomp.so.1").omp_get_nested())
"""

GLOO_THREADS_OF_FIVE_GROUPS = """
from pathlib import Path
import torch.distributed as dist
from cpu_platform.gloo import groups_share_a_thread

with groups_share_a_thread():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for _ in range(4):
        dist.barrier(dist.new_group([0]))
print(sum("gloo_tcp" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")))
"""


def in_a_new_process(program):
    return int(subprocess.check_output([sys.executable, "-c", program]).split()[-1])


def test_starting_the_kernels_leaves_nested_openmp_off():
    assert in_a_new_process(NESTING_AFTER_A_START) == 0


def test_process_groups_share_one_polling_thread(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert in_a_new_process(GLOO_THREADS_OF_FIVE_GROUPS) == 1


def test_the_shared_thread_is_on_the_interface_that_the_user_names(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(RuntimeError, match="absent0"):
        groups_share_a_thread()
