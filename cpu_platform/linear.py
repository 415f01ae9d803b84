"""Matrix products on weights that oneDNN has laid out once, instead of on every call."""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

Linear = Callable[[Tensor, Tensor | None], Tensor]
"""Takes the input and a bias, and holds the weight."""

MIN_PACKED_ELEMENTS = 1 << 17
"""Below this, the cost of calling oneDNN outweighs the product."""


def is_worth_packing(weight: Tensor) -> bool:
    large = weight.ndim == 2 and weight.numel() >= MIN_PACKED_ELEMENTS
    return large and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def make_linear(weight: Tensor) -> Linear:
    """A packed result holds a copy of `weight`, so the caller should drop its own."""
    if not is_worth_packing(weight):
        return lambda x, bias: torch.nn.functional.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x, bias: product(x, packed, bias, "none", [], "")


def no_weight() -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(0), requires_grad=False)


def pack_linear_layers(model: torch.nn.Module) -> None:
    """One layer at a time, so that memory never holds two copies of the model."""
    for layer in model.modules():
        multiplies = isinstance(layer, LinearBase | ParallelLMHead)
        # vLLM's mark on a layer whose weight the model reads directly.
        read_directly = getattr(layer, "_cpu_skip_gemm_dispatch", False)
        if multiplies and not read_directly and is_worth_packing(layer.weight):
            linear = make_linear(layer.weight.data)
            layer.cpu_linear = lambda x, _weight, bias, linear=linear: linear(x, bias)
            if isinstance(layer, LinearBase):  # an output head may double as the embedding
                layer.weight = no_weight()
