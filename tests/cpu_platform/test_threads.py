import subprocess
import sys

NESTING_AFTER_A_START = """
import ctypes
import torch
from cpu_platform.kernels.warm_up import compile_kernels

compile_kernels()
print(ctypes.CDLL("libgomp.so.1").omp_get_nested())
"""


def test_starting_the_kernels_leaves_nested_openmp_off():
    """In a new process, since numba starts only once."""
    assert subprocess.check_output([sys.executable, "-c", NESTING_AFTER_A_START]).strip() == b"0"
