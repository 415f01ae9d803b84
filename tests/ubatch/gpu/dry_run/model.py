"""The architectures that the docs run with DeepEP, as small as it takes them, with no weights."""

import json

_SIZES = {
    "dtype": "bfloat16",
    "vocab_size": 256,
    "max_position_embeddings": 1024,
    "hidden_size": 2048,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
_DEEPSEEK = _SIZES | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_QWEN = _SIZES | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "head_dim": 128,
    "num_experts": 4,
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}

CONFIGS = {
    "deepseek": _DEEPSEEK,
    "deepseek-fp8": _DEEPSEEK | {"quantization_config": _FP8},
    "deepseek-awq": _DEEPSEEK | {"quantization_config": _AWQ},
    "qwen": _QWEN,
}


def write(folder, name):
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return str(folder)
