"""One MoE layer across ranks: dispatch tokens to their experts, compute, and combine."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.ubatching import dbo_current_ubatch_id, dbo_yield

from ubatch.cpu.all_to_all import AllToAll

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes hidden states, router weights and expert ids; returns this rank's share of the output."""


class ExpertParallelLayer:
    """A token travels once to each rank that holds any of its experts, and to no other."""

    def __init__(
        self,
        all_to_all: AllToAll,
        experts: Experts,
        held_here: Tensor,
        hidden_size: int,
        top_k: int,
        dtype: torch.dtype,
    ) -> None:
        self._all_to_all, self._experts = all_to_all, experts
        self._holds = all_to_all.gather(held_here).numpy()  # [ranks, experts]
        self._columns = [hidden_size, top_k, top_k]  # a dispatched row: state, weights, ids
        self._dtype = dtype

    def __call__(
        self,
        hidden: Tensor,
        weights: Tensor,
        expert_ids: Tensor,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """While a transfer is in flight, the other microbatches compute.

        `meanwhile` runs during the combine, after the last yield. So vLLM's shared experts need
        only one output slot: no other microbatch runs before the layer reads it.
        """
        tokens_for = self._route(expert_ids)
        rows = torch.cat([hidden.float(), weights.float(), expert_ids.float()], dim=1)
        outgoing = {rank: rows.index_select(0, tokens) for rank, tokens in tokens_for.items()}
        max_tokens = self._all_to_all.max_tokens
        dispatched = self._start("dispatch", outgoing, max_tokens, sum(self._columns))
        self._yield_after("attention")

        results = self._run_experts(dispatched())
        expected = {rank: len(tokens) for rank, tokens in tokens_for.items()}
        combined = self._start("combine", results, expected, hidden.shape[1])
        self._yield_after("experts")

        meanwhile()
        self._lap("shared experts")
        output = torch.zeros(hidden.shape, dtype=torch.float32)
        for rank, share in combined().items():
            output.index_add_(0, tokens_for[rank], share)
        return output.to(hidden.dtype)

    def serve_others(self) -> None:
        """Run this rank's experts on the other ranks' tokens, when it has none of its own."""
        hidden, weights, expert_ids = (torch.empty(0, width) for width in self._columns)
        self(hidden, weights, expert_ids.long())

    def _route(self, expert_ids: Tensor) -> dict[int, Tensor]:
        """Which tokens each rank needs. An idle rank sends nothing, and no peer waits for it."""
        if len(expert_ids) == 0:
            return {}
        needed = self._holds[:, expert_ids.numpy()].any(axis=2)
        return {rank: torch.from_numpy(np.flatnonzero(row)) for rank, row in enumerate(needed)}

    def _run_experts(self, rows_from: dict[int, Tensor]) -> dict[int, Tensor]:
        if not rows_from:
            return {}
        hidden, weights, expert_ids = torch.cat(list(rows_from.values())).split(self._columns, 1)
        results = self._experts(hidden.to(self._dtype), weights, expert_ids.long())
        shares = results.split([len(rows) for rows in rows_from.values()])
        return dict(zip(rows_from, shares, strict=True))

    def _start(
        self, name: str, outgoing: dict[int, Tensor], max_incoming: dict[int, int], width: int
    ) -> Callable[[], dict[int, Tensor]]:
        return self._all_to_all.start(name, dbo_current_ubatch_id(), outgoing, max_incoming, width)

    def _yield_after(self, name: str) -> None:
        self._lap(name)
        dbo_yield()

    def _lap(self, name: str) -> None:
        self._all_to_all.timeline.lap("compute", name, dbo_current_ubatch_id())
