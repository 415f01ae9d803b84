"""Plugs our experts, and the all-to-all that feeds them, into vLLM's MoE layer."""

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.shared_experts import (
    SharedExperts,
    SharedExpertsOrder,
)
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from cpu_platform.experts import ACTIVATIONS, LocalExperts
from cpu_platform.refusals import refusal
from ubatch.cpu.all_to_all import AllToAll
from ubatch.cpu.expert_parallel import ExpertParallelLayer


class TorchMoEMethod(UnquantizedFusedMoEMethod):
    """Keeps vLLM's weight layout and loading, and replaces everything that computes."""

    # These tell the layer that `apply` moves the tokens and runs the shared experts itself.
    supports_internal_mk = True
    mk_can_overlap_shared_experts = True
    is_monolithic = False

    def __init__(self, moe: FusedMoEConfig) -> None:
        FusedMoEMethodBase.__init__(self, moe)  # the parent's would look for a compiled kernel
        self._parallel: ExpertParallelLayer | None = None
        if moe.activation.value not in ACTIVATIONS:
            raise refusal(f"a model whose experts use the activation {moe.activation.value}")
        if moe.has_bias or moe.swiglu_limit is not None:
            raise refusal("a model whose experts have biases or clamp their activation")

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: object, **__: object
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if layer.apply_router_weight_on_input:
            raise refusal("a model that applies router weights to its experts' inputs")
        # Without expert parallelism there is no map: every rank has a slice of every expert.
        everyone = torch.arange(layer.global_num_experts)
        self._local_ids = everyone if layer.expert_map is None else layer.expert_map
        self._experts = LocalExperts(
            layer.w13_weight.data, layer.w2_weight.data, self._local_ids, layer.activation.value
        )

    def connect(self, all_to_all: AllToAll) -> ExpertParallelLayer:
        """Join this layer to the same layer on the other ranks."""
        self._parallel = ExpertParallelLayer(
            all_to_all,
            self._experts,
            held_here=self._local_ids >= 0,
            hidden_size=self.moe.hidden_dim,
            top_k=self.moe.experts_per_token,
            dtype=self.moe.in_dtype,
        )
        return self._parallel

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: SharedExperts | None,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        def run_shared_experts() -> None:
            if shared_experts is not None:
                shared_experts(shared_experts_input, SharedExpertsOrder.MK_INTERNAL_OVERLAPPED)

        if self._parallel is not None:
            return self._parallel(x, topk_weights, topk_ids, meanwhile=run_shared_experts)
        run_shared_experts()
        return self._experts(x, topk_weights, topk_ids).to(x.dtype)


UnquantizedFusedMoEMethod.register_oot(TorchMoEMethod)
