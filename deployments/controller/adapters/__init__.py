"""LoRA adapters that are loaded and unloaded under traffic."""
