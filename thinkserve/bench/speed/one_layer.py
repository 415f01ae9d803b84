"""A one-layer model with random weights, so cheap that timings show the serving layer's cost."""

import json
from pathlib import Path
from typing import Any

_WORDS = 1024
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": _WORDS,
    "max_position_embeddings": 512,
    "num_hidden_layers": 1,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "bos_token_id": None,
    "eos_token_id": None,
}
_TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
}


def write(folder: Path) -> dict[str, Any]:
    """Put the model in `folder`, and return the engine options that load it."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(_WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(_TOKENIZER_CONFIG))
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    return {"model": str(folder), "load_format": "dummy"}
