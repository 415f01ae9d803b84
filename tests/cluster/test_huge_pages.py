import os
import platform
import subprocess
import sys

import pytest
from packaging.version import Version

from cluster import huge_pages

MIB = 2**20
MOVES_ITS_HEAP = """
import mmap, pathlib, re, sys
from cluster import huge_pages

def kilobytes():
    totals = pathlib.Path("/proc/self/smaps_rollup").read_text()
    return [int(re.search(name + r":\\s+(\\d+)", totals)[1]) for name in ("AnonHugePages", "Rss")]

objects = [str(number) for number in range(500_000)]
sparse = mmap.mmap(-1, 2**30, mmap.MAP_PRIVATE)
sparse.madvise(mmap.MADV_DONTFORK)  # Or the kernel would join it to its neighbours.
for at in range(0, len(sparse), 2**20):
    sparse[at] = 1
huge_pages._POLICY = pathlib.Path(sys.argv[1])
before = kilobytes()
huge_pages.move_heap().join()
assert objects == [str(number) for number in range(500_000)]
print(*(1024 * (new - old) for old, new in zip(before, kilobytes())))
"""


def growth_under(policy):
    """Of the bytes in huge pages, and of all bytes."""
    command = [sys.executable, "-c", MOVES_ITS_HEAP, policy]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": ""})
    return [int(word) for word in printed.split()]


def is_offered_only_on_request():
    kernel = Version(".".join(platform.release().split(".")[:2]))
    policy = huge_pages._POLICY
    return kernel >= Version("6.1") and policy.exists() and "[madvise]" in policy.read_text()


pytestmark = pytest.mark.skipif(
    not is_offered_only_on_request(), reason="The kernel gives huge pages always or never."
)


def test_the_heap_moves_and_a_sparse_mapping_is_not_filled():
    huge, resident = growth_under(huge_pages._POLICY)
    assert huge > 10 * MIB
    assert resident < 100 * MIB


def test_nothing_moves_on_a_node_that_forbids_huge_pages(tmp_path):
    (policy := tmp_path / "enabled").write_text("always madvise [never]\n")
    assert growth_under(policy)[0] == 0


def test_a_sandbox_with_no_policy_is_no_error(tmp_path):
    assert growth_under(tmp_path / "missing")[0] == 0
