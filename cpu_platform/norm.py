"""Registers our RMS norm with vLLM, which uses its own for inputs that ours does not support."""

import torch
from torch import Tensor
from vllm import ir

from cpu_platform.kernels.norm import normalise_rows


def _is_plain_float32(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    if weight is None or weight.shape != x.shape[-1:] or variance_size is not None:
        return False
    return x.dtype == weight.dtype == torch.float32


@ir.ops.rms_norm.register_impl("numba", supports_args=_is_plain_float32)
def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    assert weight is not None
    arrays = x.contiguous().numpy(), weight.detach().numpy()
    return torch.from_numpy(normalise_rows(*arrays, float(epsilon)))


def prefer_our_norm() -> None:
    ir.ops.rms_norm.set_default(["numba", "native"])
