"""The connector that moves a prompt's blocks from a prefill group, and what it cannot do."""

import argparse
from collections.abc import Iterator, Mapping
from typing import Any

from cluster.config import Role
from deployments.settings import vllm_options
from deployments.settings.model_shape import ModelShape

_OPTION = "kv_transfer_config"
_EXTRA = "kv_connector_extra_config"
_CONNECTORS = ("NixlConnector", "NixlPullConnector")


def with_connector(options: Mapping[str, Any], role: Role) -> dict[str, Any]:
    """`options`, with our connector's settings added to those that the user gave it."""
    given = vllm_options.json_of(_OPTION, options)
    config = given | {
        "kv_connector": _CONNECTORS[0],
        "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
        "kv_load_failure_policy": "recompute",
        # Otherwise a probe of a hybrid model finds no cached state near the end of the prompt.
        _EXTRA: {"mamba_checkpoint_backoff": True} | given.get(_EXTRA, {}),
    }
    return vllm_options.without(_OPTION, options) | {_OPTION: config}


def conflicts_in(options: Mapping[str, Any]) -> Iterator[str]:
    """The user's `engine` options that prefill groups rule out."""
    given, args = vllm_options.json_of(_OPTION, options), vllm_options.parse(options)
    refused = {
        f"{_OPTION}.kv_connector={given.get('kv_connector')}": (
            given.get("kv_connector") not in (None, *_CONNECTORS),
            "they use NixlConnector, and an engine has one connector",
        ),
        f"{_OPTION}.kv_connector_module_path": (
            given.get("kv_connector_module_path"),
            "they use vLLM's own NixlConnector",
        ),
        f"{_OPTION}.kv_load_failure_policy=fail": (
            given.get("kv_load_failure_policy") == "fail",
            "after a failed transfer, the prompt is computed again",
        ),
        f"{_OPTION}.engine_id": (given.get("engine_id"), "every rank needs an id of its own"),
        f"{_OPTION}.{_EXTRA}.bidirectional_kv_xfer": (
            given.get(_EXTRA, {}).get("bidirectional_kv_xfer"),
            "ranks that decode would hold blocks which nothing reads",
        ),
        "kv_offloading_size": (
            args.kv_offloading_size is not None,
            "vLLM would put its offloading connector in NIXL's place",
        ),
        "enable_return_routed_experts": (
            args.enable_return_routed_experts or args.aux_output_config.enabled,
            "a transfer does not carry the experts, so vLLM would compute each prompt again",
        ),
    }
    for name, (is_given, reason) in refused.items():
        if is_given:
            yield f"engine.{name} does not combine with prefill.groups: {reason}. Drop one of them."
    for name in ("pipeline_parallel_size", "prefill_context_parallel_size"):
        if getattr(args, name) > 1:
            yield (
                f"NIXL cannot transfer to a rank with engine.{name}={getattr(args, name)}. Drop "
                f"it, or drop prefill.groups. Prefill groups may have prefill.engine.{name}."
            )


def layout_problems(
    decode: argparse.Namespace, prefill: argparse.Namespace, shape: ModelShape | None
) -> Iterator[str]:
    """NIXL finds these only at the first transfer, and every transfer would then fail."""
    ours, theirs = decode.tensor_parallel_size, prefill.tensor_parallel_size
    given, other = (
        f"prefill.engine.tensor_parallel_size={theirs}",
        f"engine.tensor_parallel_size={ours}",
    )
    if max(ours, theirs) % min(ours, theirs):
        yield f"NIXL cannot transfer from {given} to {other}. Set one to a multiple of the other."
    elif shape and shape.sharded_kv_heads and theirs > max(ours, shape.sharded_kv_heads):
        yield (
            f"{given} would repeat the model's {shape.sharded_kv_heads} KV heads, and NIXL cannot "
            f"then transfer to {other}. Set it to {max(ours, shape.sharded_kv_heads)} or less."
        )
    if shape and shape.has_state_layers and prefill.pipeline_parallel_size > 1:
        yield (
            "NIXL cannot transfer a hybrid model's state from a pipeline. "
            "Drop prefill.engine.pipeline_parallel_size."
        )
