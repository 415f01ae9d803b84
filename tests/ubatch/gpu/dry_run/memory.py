"""Stands in for the driver's virtual memory, in which vLLM grows its KV cache after warm-up."""

import ctypes
import mmap

import torch

_DLPACK_CPU = 1


class _Driver:
    dlpack_device_type = _DLPACK_CPU

    def __init__(self):
        self._reservations = []

    def granularity(self, *args):
        return mmap.PAGESIZE

    def reserve(self, size):
        self._reservations.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._reservations[-1]))

    def _nothing(self, *args):
        pass

    ensure_context = unusable_runtime_reason = create = map = set_access = _nothing
    unmap = release = free_reserved = _nothing


def install():
    from vllm.utils import extensible_tensor, vmm_driver

    vmm_driver.CudaVmmDriver = _Driver
    torch.accelerator.is_available = lambda: True
    view, resize = (
        extensible_tensor.uint8_tensor_from_ptr,
        extensible_tensor.ExtensibleTensor.resize_segments_,
    )
    extensible_tensor.uint8_tensor_from_ptr = lambda start, size, gpu: view(start, size, 0)
    # New pages are zero already, and writing to them would take the host's memory.
    extensible_tensor.ExtensibleTensor.resize_segments_ = lambda tensor, sizes, zero_new: resize(
        tensor, sizes
    )
