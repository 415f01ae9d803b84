"""An engine's vLLM config without its secrets, to be stored while the model sleeps."""

import io
import pickle
from typing import Any

from ray import cloudpickle

_TOKEN, _CREDENTIALS = "token", "credentials"


def without_secrets(config: Any) -> bytes:
    """Leaves out the Hub's token, and the options of loaders and connectors, which may be keys."""
    token = config.model_config.hf_token
    options = [
        config.load_config.model_loader_extra_config,
        getattr(config.kv_transfer_config, "kv_connector_extra_config", None),
        getattr(config.ec_transfer_config, "ec_connector_extra_config", None),
    ]
    private = {id(each) for each in options if each}

    class Pickler(cloudpickle.CloudPickler):
        def persistent_id(self, value: object) -> str | None:
            if token and type(value) is str and value == token:
                return _TOKEN
            return _CREDENTIALS if id(value) in private else None

    Pickler(file := io.BytesIO()).dump(config)
    return file.getvalue()


def restored(kept: bytes, hf_token: str | None) -> Any:
    """The config as a Gateway needs it, which may have to download the tokenizer."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> object:
            return hf_token if name == _TOKEN else {}

    return Unpickler(io.BytesIO(kept)).load()
