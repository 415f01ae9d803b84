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
WINDOW = 24

HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, INTERMEDIATE = 64, 4, 2, 16, 96
EXPERTS, EXPERT_SIZE = 8, 32


def tiny_dense(layers: int = 2) -> str:
    """A Llama."""
    return _cached("dense", "LlamaForCausalLM", model_type="llama", num_hidden_layers=layers)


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
    config |= {
        "vocab_size": len(vocabulary),
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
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
    is_moe = "num_experts" in config

    def linear(name, outputs, inputs, gain=1.0, bias=False):
        weights[f"{name}.weight"] = rng.normal(0, gain / inputs**0.5, (outputs, inputs))
        if bias:
            weights[f"{name}.bias"] = rng.normal(0, 0.1, outputs)

    def norm(name):
        weights[f"{name}.weight"] = rng.uniform(0.8, 1.2, HIDDEN)

    def mlp(name, size):
        linear(f"{name}.gate_proj", size, HIDDEN)
        linear(f"{name}.up_proj", size, HIDDEN)
        linear(f"{name}.down_proj", HIDDEN, size, gain=2)

    weights["model.embed_tokens.weight"] = rng.normal(0, 1, (config["vocab_size"], HIDDEN))
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        norm(f"{layer}.post_attention_layernorm")
        # Sharp attention with a strong output makes every token depend on its context.
        linear(f"{layer}.self_attn.q_proj", HEADS * HEAD_SIZE, HIDDEN, gain=2.5, bias=is_moe)
        linear(f"{layer}.self_attn.k_proj", KV_HEADS * HEAD_SIZE, HIDDEN, bias=is_moe)
        linear(f"{layer}.self_attn.v_proj", KV_HEADS * HEAD_SIZE, HIDDEN, bias=is_moe)
        linear(f"{layer}.self_attn.o_proj", HIDDEN, HEADS * HEAD_SIZE, gain=1.5)
        if is_moe:
            linear(f"{layer}.mlp.gate", EXPERTS, HIDDEN)
            linear(f"{layer}.mlp.shared_expert_gate", 1, HIDDEN)
            mlp(f"{layer}.mlp.shared_expert", INTERMEDIATE)
            for expert in range(EXPERTS):
                mlp(f"{layer}.mlp.experts.{expert}", EXPERT_SIZE)
        else:
            mlp(f"{layer}.mlp", INTERMEDIATE)
    norm("model.norm")
    linear("lm_head", config["vocab_size"], HIDDEN, gain=3)
    return {name: weight.astype(np.float32) for name, weight in weights.items()}
