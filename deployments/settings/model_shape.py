"""A model's kind and rough size, from its config alone.

This lower bound is quick enough for every start. A dry run counts each tensor: see `sizing`.
"""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class ModelShape:
    experts: int
    replicated_parameters: int
    """A lower bound on the weights that every data-parallel rank holds."""
    expert_parameters: int
    """An estimate of the weights that a group holds once."""
    quantized_bits: int | None = None
    """The size of a weight, if the checkpoint is quantized and says to what."""
    has_state_layers: bool = False
    """Whether some layers are state-space or linear attention."""
    sharded_kv_heads: int = 0
    """The KV heads of a model with plain attention alone. Otherwise, or if unknown, 0."""

    @classmethod
    def of(cls, config: Any) -> Self:
        """Read a transformers config. Sizes that it does not give count as zero."""

        def size(*names: str) -> int:
            values = (getattr(config, name, None) for name in names)
            values = (max(v, default=0) if isinstance(v, list) else v for v in values)
            return next((value for value in values if isinstance(value, int) and value), 0)

        experts = size("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")
        hidden, layers = size("hidden_size"), size("num_hidden_layers")
        mlp = 3 * hidden * size("moe_intermediate_size", "intermediate_size")
        attention = 2 * hidden * hidden
        replicated = size("vocab_size") * hidden + layers * (attention + (0 if experts else mlp))
        expert_layers = max(0, layers - size("first_k_dense_replace"))
        has_state = size("mamba_d_state", "ssm_state_size", "linear_conv_kernel_dim") > 0
        is_plain = not (has_state or size("kv_lora_rank"))
        heads = size("num_key_value_heads") if is_plain else 0
        in_experts = expert_layers * experts * mlp
        return cls(experts, replicated, in_experts, _quantized_bits(config), has_state, heads)

    def parameters_per_rank(self, group_size: int) -> int:
        return self.replicated_parameters + self.expert_parameters // group_size

    def bytes_per_rank(self, group_size: int, unquantized_bytes: int) -> int:
        bits = self.quantized_bits or 8 * unquantized_bytes
        return self.parameters_per_rank(group_size) * bits // 8


def _quantized_bits(config: Any) -> int | None:
    quantization = getattr(config, "quantization_config", None)
    if not isinstance(quantization, dict):
        return None
    return 8 if quantization.get("quant_method") == "fp8" else quantization.get("bits")
