"""The `kv_transfer_config` that moves a prompt's blocks from a prefill group to a decode group."""

from collections.abc import Mapping
from typing import Any

from cluster.config import Role
from deployments.settings import vllm_options

OPTION = "kv_transfer_config"
_EXTRA = "kv_connector_extra_config"


def with_connector(options: Mapping[str, Any], role: Role) -> dict[str, Any]:
    """`options`, with our connector's settings added to those that the user gave it."""
    given = vllm_options.json_of(OPTION, options)
    config = given | {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
        "kv_load_failure_policy": "recompute",
        # Otherwise a probe of a hybrid model finds no cached state near the end of the prompt.
        _EXTRA: {"mamba_checkpoint_backoff": True} | given.get(_EXTRA, {}),
    }
    return vllm_options.without(OPTION, options) | {OPTION: config}
