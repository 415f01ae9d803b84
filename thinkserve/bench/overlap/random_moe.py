"""A mixture of experts with no weights on disk, shaped for timing on a CPU."""

import json
from pathlib import Path
from typing import Any

NAME = "random-weight MoE"

# The model is narrow, so that arithmetic takes longer than reading the weights. It is deep, so
# that filling and draining the microbatch pipeline is a small part of a step. Attention and experts
# cost about the same, so each can hide a transfer.
_CONFIG = {
    "architectures": ["Qwen2MoeForCausalLM"],
    "model_type": "qwen2_moe",
    "dtype": "float32",
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
    "num_hidden_layers": 12,
    "hidden_size": 384,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}


def write(folder: Path) -> dict[str, Any]:
    """Put the model in `folder`, and return the engine options that load it."""
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    return {"model": str(folder), "load_format": "dummy"}
