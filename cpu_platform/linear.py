"""Matrix products. Which way is quickest depends on the size of the weight and the rows."""

from collections.abc import Callable, Sequence

import numba
import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from cpu_platform.kernel import multiply_groups

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""vLLM's `cpu_linear`: from the input, the layer's weight and its bias to the output."""

MAX_KERNEL_ROWS = 16
"""With more rows than this, BLAS beats our kernel."""
MIN_KERNEL_ELEMENTS = 1 << 16
"""A smaller weight stays in the CPU's cache, and does not repay compiling the kernel."""
MIN_PACKED_ELEMENTS = 1 << 22
"""From this size, a weight that oneDNN has laid out once beats both at all but the fewest rows."""


class GroupedLinear:
    """Multiplies consecutive groups of rows, each by its own matrix of a stack."""

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights
        self._array = weights.numpy() if _suits_kernel(weights) else None
        if self._array is not None:
            self(weights.new_zeros(1, weights.shape[2]), [1])  # compile now, not in a request

    def __call__(self, x: Tensor, rows_by_group: Sequence[int]) -> Tensor:
        out = x.new_empty(len(x), self._weights.shape[1])
        few_rows, stop = [], 0
        for index, rows in enumerate(rows_by_group):
            start, stop = stop, stop + rows
            if self._array is not None and 0 < rows <= MAX_KERNEL_ROWS:
                few_rows.append((index, start, stop))
            elif rows:
                torch.mm(x[start:stop], self._weights[index].T, out=out[start:stop])
        if few_rows:
            threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
            numba.set_num_threads(threads)  # per thread, and microbatches have their own
            inputs = x.contiguous().numpy()
            multiply_groups(inputs, self._array, np.array(few_rows), out.numpy(), threads)
        return out


def speed_up_linear_layers(model: torch.nn.Module) -> None:
    """One layer at a time, so that memory never holds two copies of the model."""
    for layer in model.modules():
        # The flag is vLLM's mark on a layer whose weight the model reads directly.
        read_directly = getattr(layer, "_cpu_skip_gemm_dispatch", False)
        if not isinstance(layer, LinearBase | ParallelLMHead) or read_directly:
            continue
        weight = layer.weight.data
        # An output head may double as the embedding, so it keeps its layout.
        if isinstance(layer, LinearBase) and _suits_packing(weight):
            layer.cpu_linear = packed_linear(weight)
            layer.weight = torch.nn.Parameter(torch.empty(0), requires_grad=False)
        elif _suits_kernel(weight[None]):
            layer.cpu_linear = in_place_linear(weight)


def packed_linear(weight: Tensor) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, MAX_KERNEL_ROWS)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x, _, bias: product(x, packed, bias, "none", [], "")


def in_place_linear(weight: Tensor) -> Linear:
    product = GroupedLinear(weight[None])

    def linear(x: Tensor, _: Tensor, bias: Tensor | None) -> Tensor:
        if x.ndim != 2:
            return linear(x.reshape(-1, x.shape[-1]), _, bias).view(*x.shape[:-1], -1)
        out = product(x, [len(x)])
        return out if bias is None else out.add_(bias)

    return linear


def _suits_kernel(weights: Tensor) -> bool:
    if weights.ndim != 3 or weights.dtype != torch.float32 or not weights.is_contiguous():
        return False
    stacked, outputs, inputs = weights.shape
    return stacked > 0 and outputs % 4 == 0 and outputs * inputs >= MIN_KERNEL_ELEMENTS


def _suits_packing(weight: Tensor) -> bool:
    large = weight.ndim == 2 and weight.numel() >= MIN_PACKED_ELEMENTS
    return large and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
