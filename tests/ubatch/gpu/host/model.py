"""A stack of vLLM's real MoE runners over DeepEP, and the same model in plain torch.

Experts compute in float64 and a token's route depends on its id alone, so a token's result does
not depend on its batch: a split step must equal an unsplit one bit for bit.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from vllm.model_executor.layers.fused_moe import config as moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ht import (
    DeepEPHTPrepareAndFinalize,
)
from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ll import (
    DeepEPLLPrepareAndFinalize,
)
from vllm.model_executor.layers.fused_moe.router.custom_routing_router import CustomRoutingRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from .deep_ep import dequantize, quantize

HIDDEN = 2048  # The smallest that low latency takes.
INNER, EXPERTS, TOP_K, LAYERS, VOCABULARY, MAX_TOKENS = 16, 8, 2, 3, 128, 64


def _random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


EMBEDDING = _random(0, VOCABULARY, HIDDEN)
ROUTER_LOGITS = _random(1, LAYERS, VOCABULARY, EXPERTS).float()
# The last expert of each layer is the shared one.
UP = _random(2, LAYERS, EXPERTS + 1, 2 * INNER, HIDDEN) / HIDDEN**0.5
DOWN = _random(3, LAYERS, EXPERTS + 1, HIDDEN, INNER) / INNER**0.5


def mlp(x, up, down):
    gate, value = (x.double() @ up.double().T).chunk(2, -1)
    return (F.silu(gate) * value) @ down.double().T


def route(gating_output, **_):
    logits, experts = gating_output.topk(TOP_K)
    return logits.softmax(-1), experts


def reference(token_ids, shared, fp8):
    """Every expert on every token, with no ranks, vLLM or DeepEP."""
    x = EMBEDDING[token_ids].double()
    for layer in range(LAYERS):
        weights, experts = route(ROUTER_LOGITS[layer, token_ids])
        sent = dequantize(*quantize(x)) if fp8 else x
        outputs = torch.stack([mlp(sent, UP[layer, e], DOWN[layer, e]) for e in range(EXPERTS)], 1)
        chosen = outputs[torch.arange(len(x))[:, None], experts]
        x = (
            x
            + (weights[..., None] * chosen).sum(1)
            + shared * mlp(x, UP[layer, -1], DOWN[layer, -1])
        )
    return x


class Model(torch.nn.Module):
    def __init__(self, parallel_config, buffer, shared, fp8):
        super().__init__()
        self.layers = [
            _layer(index, parallel_config, buffer, shared, fp8) for index in range(LAYERS)
        ]

    def forward(self, input_ids, positions):
        x = EMBEDDING[input_ids]
        for index, layer in enumerate(self.layers):
            x = x + layer(x, ROUTER_LOGITS[index, input_ids])
        return x

    def rebuild_kernels(self):
        """As reloading the weights does."""
        for layer in self.layers:
            layer.routed_experts.build_kernel()


def _layer(index, parallel, buffer, shared, fp8):
    rank, size = parallel.data_parallel_rank, parallel.data_parallel_size
    config = moe.FusedMoEConfig(
        num_experts=EXPERTS,
        experts_per_token=TOP_K,
        hidden_dim=HIDDEN,
        intermediate_size=INNER,
        num_local_experts=EXPERTS // size,
        num_logical_experts=EXPERTS,
        activation=MoEActivation.SILU,
        device="cpu",
        routing_method=moe.RoutingMethodType.Custom,
        in_dtype=torch.bfloat16,
        moe_parallel_config=moe.FusedMoEParallelConfig(
            tp_size=1,
            pcp_size=1,
            sp_size=1,
            dp_size=size,
            ep_size=size,
            tp_rank=0,
            pcp_rank=0,
            dp_rank=rank,
            ep_rank=rank,
            use_ep=True,
            all2all_backend=parallel.all2all_backend,
            enable_eplb=False,
        ),
    )
    return MoERunner(
        f"layers.{index}.experts",
        config,
        CustomRoutingRouter(TOP_K, EXPERTS, route),
        _RoutedExperts(index, config, buffer, fp8),
        enable_dbo=parallel.enable_dbo,
        shared_experts=_SharedExpert(index) if shared else None,
    )


class _SharedExpert(torch.nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index

    def forward(self, x):
        return mlp(x, UP[self.index, -1], DOWN[self.index, -1]).to(x.dtype)


class _Method(FusedMoEMethodBase):
    create_weights = get_fused_moe_quant_config = None


class _RoutedExperts(SimpleNamespace):
    """Holds the weights and the kernel, in place of vLLM's class that loads a checkpoint."""

    def __init__(self, index, config, buffer, fp8):
        first = config.ep_rank * config.num_local_experts
        self.local = slice(first, first + config.num_local_experts)
        self.index, self.config, self.buffer, self.fp8 = index, config, buffer, fp8
        self.quant_method = _Method(config)
        self.build_kernel()

    def build_kernel(self):
        config, size = self.config, self.config.ep_size
        quant = moe.FUSED_MOE_UNQUANTIZED_CONFIG
        if self.fp8:
            quant = moe.fp8_w8a8_moe_quant_config(None, None, block_shape=[128, 128])
        if config.use_deepep_ll_kernels:
            transport = DeepEPLLPrepareAndFinalize(self.buffer, MAX_TOKENS, size, self.fp8)
            experts = _BatchedExperts(config, quant, MAX_TOKENS, size)
        else:
            transport = DeepEPHTPrepareAndFinalize(self.buffer, size, size, self.local.start)
            experts = _ContiguousExperts(config, quant)
        self.quant_method.moe_kernel = mk.FusedMoEKernel(transport, experts)

    def _ensure_moe_quant_config_init(self):
        pass

    def forward_modular(self, x, topk_weights, topk_ids, **shared_experts):
        up, down = UP[self.index, self.local], DOWN[self.index, self.local]
        return self.quant_method.moe_kernel.apply(
            x, up, down, topk_weights, topk_ids, MoEActivation.SILU, EXPERTS, None, False,
            **shared_experts,
        )  # fmt: skip


class _Experts(mk.FusedMoEExpertsModular):
    """Like the GPU kernels, these leave their output in the workspace that vLLM hands them."""

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = None
    _supports_activation = _supports_parallel_config = None

    def apply(self, output, hidden_states, a1q_scale, **arguments):
        x = hidden_states if a1q_scale is None else dequantize(hidden_states, a1q_scale)
        self.compute(output, x, **arguments)


class _BatchedExperts(_Experts):
    activation_format = staticmethod(lambda: mk.FusedMoEActivationFormat.BatchedExperts)
    finalize_weight_and_reduce_impl = TopKWeightAndReduceDelegate

    def workspace_shapes(self, M, N, K, top_k, global_experts, local_experts, *_):
        return (local_experts, M, K), (M, N), (local_experts, M, K)

    def compute(self, output, x, w1, w2, expert_tokens_meta, **_):
        for expert, count in enumerate(expert_tokens_meta.expert_num_tokens):
            output[expert, :count] = mlp(x[expert, :count], w1[expert], w2[expert])


class _ContiguousExperts(_Experts):
    activation_format = staticmethod(lambda: mk.FusedMoEActivationFormat.Standard)
    finalize_weight_and_reduce_impl = TopKWeightAndReduceNoOP

    def workspace_shapes(self, M, N, K, *_):
        return (M, K), (M, N), (M, K)

    def compute(self, output, x, w1, w2, topk_ids, topk_weights, **_):
        total = torch.zeros(output.shape, dtype=torch.float64)
        first = self.moe_config.ep_rank * len(w1)
        for expert in range(len(w1)):
            weights = (topk_weights * (topk_ids == first + expert)).sum(1, keepdim=True)
            total += weights * mlp(x, w1[expert], w2[expert])
        output.copy_(total)
