"""Chooses the fastest matrix product for the size of the weight and the number of input rows.

There are three: torch's BLAS, a kernel that reads the weight in place (`kernels/product.py`), and
one that needs the weight repacked into panels (`kernels/panels.py`).
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from cpu_platform.kernels.panels import lay_out, multiply_panels
from cpu_platform.kernels.product import multiply_groups
from cpu_platform.kernels.threads import match_torch_threads
from cpu_platform.kernels.vectors import LANES

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""vLLM's `cpu_linear`: from the input, the layer's weight and its bias to the output."""

MAX_KERNEL_ROWS = 16
"""With more rows than this, BLAS beats the kernel that reads a weight in place."""
MAX_ROWS_BESIDE_PANELS = 2
"""With more rows than this, the panel kernel beats the in-place kernel."""
MIN_KERNEL_ELEMENTS = 1 << 16
"""A smaller weight stays in the CPU's cache, where BLAS is as quick."""
MIN_PACKED_ELEMENTS = 1 << 20
"""In a large model, a weight of at least this size is kept only as panels."""
MAX_DOUBLED_BYTES = 1 << 30
"""A model this small keeps its weights in both layouts, and uses the better one in each step."""


class GroupedLinear:
    """Multiplies consecutive groups of rows, each by its own matrix of a stack."""

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights
        self._array = weights.numpy() if _suits_kernel(weights) else None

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
            inputs, threads = x.contiguous().numpy(), match_torch_threads()
            multiply_groups(inputs, self._array, np.array(few_rows), out.numpy(), threads)
        return out


def speed_up_linear_layers(model: torch.nn.Module) -> None:
    """Give each linear layer its fastest product.

    Layers are repacked one at a time, so that memory never holds two copies of a large model.
    """
    is_small = sum(weight.nbytes for weight in model.parameters()) <= MAX_DOUBLED_BYTES
    for layer in model.modules():
        # The flag is vLLM's mark on a layer whose weight the model reads directly.
        read_directly = getattr(layer, "_cpu_skip_gemm_dispatch", False)
        if not isinstance(layer, LinearBase | ParallelLMHead) or read_directly:
            continue
        weight = layer.weight.data
        if not _suits_kernel(weight[None]):
            continue
        fits_panels = len(weight) % LANES == 0
        # An output head may share its weight with the embedding, so it must keep its layout.
        may_repack = isinstance(layer, LinearBase) and weight.numel() >= MIN_PACKED_ELEMENTS
        if fits_panels and is_small:
            layer.cpu_linear = in_place_linear(
                weight, MAX_ROWS_BESIDE_PANELS, packed_linear(weight)
            )
        elif fits_panels and may_repack:
            layer.cpu_linear = packed_linear(weight)
            layer.weight = torch.nn.Parameter(torch.empty(0), requires_grad=False)
        else:
            layer.cpu_linear = in_place_linear(weight)


def packed_linear(weight: Tensor) -> Linear:
    panels, (outputs, inputs) = lay_out(weight.numpy()), weight.shape

    def linear(x: Tensor, _: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty(*x.shape[:-1], outputs)
        match_torch_threads()
        rows = x.contiguous().numpy().reshape(-1, inputs)
        multiply_panels(rows, panels, out.numpy().reshape(-1, outputs))
        return out if bias is None else out.add_(bias)

    return linear


def in_place_linear(
    weight: Tensor,
    max_rows: int = MAX_KERNEL_ROWS,
    for_many_rows: Linear = torch.nn.functional.linear,
) -> Linear:
    """Like `GroupedLinear` with one group, but with fewer Python calls.

    At batch size 1, those calls cost nearly as much as the product itself.
    """
    stack, (outputs, inputs) = weight.numpy()[None], weight.shape
    one_group = [np.array([(0, 0, rows)]) for rows in range(max_rows + 1)]

    def linear(x: Tensor, _: Tensor, bias: Tensor | None) -> Tensor:
        if x.numel() > max_rows * inputs:
            return for_many_rows(x, weight, bias)
        given = x.contiguous().numpy()
        rows = given.reshape(-1, inputs)
        out = np.empty((len(rows), outputs), np.float32)
        multiply_groups(rows, stack, one_group[len(rows)], out, match_torch_threads())
        result = torch.from_numpy(out.reshape(*given.shape[:-1], outputs))
        return result if bias is None else result.add_(bias)

    return linear


def _suits_kernel(weights: Tensor) -> bool:
    large = weights.ndim == 3 and weights.shape[1:].numel() >= MIN_KERNEL_ELEMENTS
    return large and weights.dtype == torch.float32 and weights.is_contiguous()
