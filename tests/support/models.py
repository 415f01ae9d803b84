"""Tiny random-weight models, made on first use and cached on disk.

Each function returns the path of a folder that vLLM and transformers both load. All share one
tokenizer of 375 tokens. Greedy output is printable ASCII and never holds a marker or the end
token, so it runs to `max_tokens`; ask for those tokens with `logit_bias`.
"""

import getpass
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from tests.support import tokenizer

CONTEXT = 4096
CONTEXT_BEFORE_YARN = 128
WINDOW = 24

HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, INTERMEDIATE = 64, 4, 2, 16, 96
EXPERTS, EXPERT_SIZE = 8, 32


def tiny_dense(layers: int = 2) -> str:
    """A Llama."""
    return _cached("dense", "LlamaForCausalLM", model_type="llama", num_hidden_layers=layers)


def tiny_qwen2() -> str:
    """The architecture of R1-Distill-Qwen-32B. Each of two shards has two KV heads."""
    return _cached(
        "qwen2",
        "Qwen2ForCausalLM",
        model_type="qwen2",
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=8,
    )


def tiny_sliding() -> str:
    """A model whose first layer sees `WINDOW` tokens and whose second sees all."""
    return _cached(
        "sliding",
        "MistralForCausalLM",
        model_type="ministral",
        num_hidden_layers=2,
        sliding_window=WINDOW,
        layer_types=["sliding_attention", "full_attention"],
    )


def tiny_moe(lopsided: bool = False) -> str:
    """A Qwen2-MoE: two of eight routed experts a token, and a shared expert.

    A lopsided one only ever picks among the first four, so the second of two expert-parallel
    ranks receives no token.
    """
    return _cached(
        "moe-lopsided" if lopsided else "moe",
        "Qwen2MoeForCausalLM",
        model_type="qwen2_moe",
        num_hidden_layers=3,
        num_experts=EXPERTS,
        num_experts_per_tok=2,
        moe_intermediate_size=EXPERT_SIZE,
        shared_expert_intermediate_size=INTERMEDIATE,
        norm_topk_prob=True,
        decoder_sparse_step=1,
    )


def tiny_deepseek_v2() -> str:
    """V2's routing, by the best softmax score of each group, and V2-Lite's full-rank queries."""
    return _deepseek(
        2,
        mscale=0.707,
        q_lora_rank=None,
        n_shared_experts=2,
        topk_method="group_limited_greedy",
        scoring_func="softmax",
        norm_topk_prob=False,
        routed_scaling_factor=4.0,
    )


def tiny_deepseek_v3() -> str:
    """The architecture of V3 and R1: routing by biased sigmoid scores, and low-rank queries."""
    return _deepseek(
        3,
        mscale=1.0,
        q_lora_rank=40,
        n_shared_experts=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
    )


def _deepseek(version: int, mscale: float, **config) -> str:
    """A dense layer, then two MoE layers that pick four experts from two of four groups."""
    return _cached(
        f"deepseek-v{version}",
        f"DeepseekV{version}ForCausalLM",
        model_type=f"deepseek_v{version}",
        num_hidden_layers=3,
        first_k_dense_replace=1,
        n_routed_experts=16,
        num_experts_per_tok=4,
        n_group=4,
        topk_group=2,
        moe_intermediate_size=EXPERT_SIZE,
        num_key_value_heads=HEADS,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=8,
        v_head_dim=12,
        rope_scaling={
            "type": "yarn",
            "factor": CONTEXT // CONTEXT_BEFORE_YARN,
            "original_max_position_embeddings": CONTEXT_BEFORE_YARN,
            "beta_fast": 32,
            "beta_slow": 1,
            "mscale": mscale,
            "mscale_all_dim": mscale,
        },
        **config,
    )


def _cached(name: str, architecture: str, **config) -> str:
    recipe = Path(__file__).read_text() + Path(tokenizer.__file__).read_text() + repr(config)
    cache = Path(tempfile.gettempdir()) / f"thinkserve-models-{getpass.getuser()}"
    folder = cache / f"tiny-{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    if not folder.exists():
        cache.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=cache))
        _write_model(draft, {"architectures": [architecture], **config}, "lopsided" in name)
        try:
            draft.rename(folder)
        except OSError:  # another process finished the same model first
            shutil.rmtree(draft)
    return str(folder)


def _write_model(folder: Path, config: dict, lopsided: bool) -> None:
    from safetensors.numpy import save_file

    vocabulary = tokenizer.write_tokenizer(folder)
    defaults = {
        "vocab_size": len(vocabulary),
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": vocabulary[tokenizer.EOS],
        "pad_token_id": None,
        "dtype": "float32",
    }
    if "kv_lora_rank" not in config:
        defaults["head_dim"] = HEAD_SIZE
    config = defaults | config
    weights = _random_weights(config)
    unwanted = [i for piece, i in vocabulary.items() if not tokenizer.is_plain_text(piece)]
    weights["lm_head.weight"][unwanted] *= 0.01
    if lopsided:
        for name, router in weights.items():
            if name.endswith("mlp.gate.weight"):
                # Of the scores a, b, -a, -b and zeros, the top two are always |a| and |b|.
                router[2:4], router[4:] = -router[:2], 0
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def _random_weights(config: dict) -> dict:
    import numpy as np

    rng = np.random.default_rng(0)
    weights = {}
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]

    def linear(name, outputs, inputs, gain=1.0, bias=False):
        weights[f"{name}.weight"] = rng.normal(0, gain / inputs**0.5, (outputs, inputs))
        if bias:
            weights[f"{name}.bias"] = rng.normal(0, 0.1, outputs)

    def norm(name, size=HIDDEN):
        weights[f"{name}.weight"] = rng.uniform(0.8, 1.2, size)

    def mlp(name, size):
        linear(f"{name}.gate_proj", size, HIDDEN)
        linear(f"{name}.up_proj", size, HIDDEN)
        linear(f"{name}.down_proj", HIDDEN, size, gain=2)

    def attention(name):
        size, bias = config["head_dim"], config["model_type"].startswith("qwen2")
        # Sharp attention with a strong output makes every token depend on its context.
        linear(f"{name}.q_proj", heads * size, HIDDEN, gain=2.5, bias=bias)
        linear(f"{name}.k_proj", kv_heads * size, HIDDEN, bias=bias)
        linear(f"{name}.v_proj", kv_heads * size, HIDDEN, bias=bias)
        linear(f"{name}.o_proj", HIDDEN, heads * size, gain=1.5)

    def latent_attention(name):
        plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        value, q_rank, kv_rank = config["v_head_dim"], config["q_lora_rank"], config["kv_lora_rank"]
        if q_rank:
            linear(f"{name}.q_a_proj", q_rank, HIDDEN)
            norm(f"{name}.q_a_layernorm", q_rank)
            linear(f"{name}.q_b_proj", heads * (plain + rotary), q_rank, gain=1.5)
        else:
            linear(f"{name}.q_proj", heads * (plain + rotary), HIDDEN, gain=1.5)
        linear(f"{name}.kv_a_proj_with_mqa", kv_rank + rotary, HIDDEN)
        norm(f"{name}.kv_a_layernorm", kv_rank)
        linear(f"{name}.kv_b_proj", heads * (plain + value), kv_rank)
        linear(f"{name}.o_proj", HIDDEN, heads * value, gain=1.5)

    def qwen_moe(name):
        linear(f"{name}.gate", EXPERTS, HIDDEN)
        linear(f"{name}.shared_expert_gate", 1, HIDDEN)
        mlp(f"{name}.shared_expert", INTERMEDIATE)
        for expert in range(EXPERTS):
            mlp(f"{name}.experts.{expert}", EXPERT_SIZE)

    def deepseek_moe(name):
        experts = config["n_routed_experts"]
        linear(f"{name}.gate", experts, HIDDEN)
        if config["topk_method"] == "noaux_tc":
            weights[f"{name}.gate.e_score_correction_bias"] = rng.normal(0, 0.1, experts)
        mlp(f"{name}.shared_experts", config["n_shared_experts"] * EXPERT_SIZE)
        for expert in range(experts):
            mlp(f"{name}.experts.{expert}", EXPERT_SIZE)

    weights["model.embed_tokens.weight"] = rng.normal(0, 1, (config["vocab_size"], HIDDEN))
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        norm(f"{layer}.post_attention_layernorm")
        (latent_attention if "kv_lora_rank" in config else attention)(f"{layer}.self_attn")
        if "num_experts" in config:
            qwen_moe(f"{layer}.mlp")
        elif "n_routed_experts" in config and index >= config["first_k_dense_replace"]:
            deepseek_moe(f"{layer}.mlp")
        else:
            mlp(f"{layer}.mlp", INTERMEDIATE)
    norm("model.norm")
    linear("lm_head", config["vocab_size"], HIDDEN, gain=3)
    return {name: weight.astype(np.float32) for name, weight in weights.items()}
