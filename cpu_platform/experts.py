"""The experts that one rank holds of one MoE layer."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from cpu_platform.linear import GroupedLinear

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


class LocalExperts:
    """Gated MLPs. Tokens are grouped by expert, so each expert's weights are read once a call."""

    def __init__(self, gate_up: Tensor, down: Tensor, local_ids: Tensor, activation: str) -> None:
        """`local_ids` maps each of the model's experts to its index in the weights, or to -1."""
        self._gate_up, self._down = GroupedLinear(gate_up), GroupedLinear(down)
        self._local_ids = local_ids.numpy()
        self._activation = ACTIVATIONS[activation]

    def __call__(self, hidden: Tensor, weights: Tensor, expert_ids: Tensor) -> Tensor:
        """For each token, the weighted sum over those of its experts that are here."""
        output = torch.zeros(hidden.shape, dtype=torch.float32)
        local_ids = self._local_ids[expert_ids.numpy()].ravel()
        choices = np.argsort(local_ids, kind="stable")[np.count_nonzero(local_ids < 0) :]
        if len(choices) == 0:
            return output
        loads = np.bincount(local_ids[choices]).tolist()
        tokens = torch.from_numpy(choices // expert_ids.shape[1])

        gate, up = self._gate_up(hidden.index_select(0, tokens), loads).chunk(2, dim=1)
        results = self._down(self._activation(gate).mul_(up), loads).float()
        results *= weights.reshape(-1, 1)[torch.from_numpy(choices)]
        return output.index_add_(0, tokens, results)
