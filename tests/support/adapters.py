"""An adapter's folder for workers that compute nothing. Its weights are one word."""

import json


def write_adapter(folder, weights, rank=8):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"r": rank, "lora_alpha": 16, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_text(weights)
    return str(folder)
