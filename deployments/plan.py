"""Resolve the settings into what each deployment is given, or refuse them by name."""

import argparse
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm.transformers_utils.config import get_config

from cluster import vllm_options
from cluster.config import EngineSpec
from deployments import machine
from deployments.adaptive.models import reasoning_parser_for
from deployments.defaults import default_options
from deployments.model_shape import ModelShape
from deployments.settings import Settings, SettingsError
from ubatch.config import Microbatching
from ubatch.gpu.config import check_options as check_gpu_options

PARALLEL_SIZES = ("data_parallel_size", "tensor_parallel_size", "pipeline_parallel_size")

_NOT_OURS_TO_OBEY = {
    "thinkserve places the ranks itself; set `groups` and engine.data_parallel_size": (
        "data_parallel_rank data_parallel_start_rank data_parallel_size_local "
        "data_parallel_address data_parallel_rpc_port data_parallel_backend "
        "data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb "
        "device_ids headless nnodes node_rank"
    ),
    "a group restarts and scales whole; set cluster.max_groups": (
        "enable_elastic_ep enable_fault_tolerance"
    ),
    "set gateway.replicas": "api_server_count",
    "set gateway.max_requests": "max_num_queued_reqs",
    "Ray Serve runs the HTTP server; set `http_options` in a Serve config": (
        "uds grpc ssl_keyfile ssl_certfile ssl_ca_certs"
    ),
    "name the model with `model`, and give the file's options under `engine`": "config model_tag",
}


@dataclass(frozen=True)
class Plan:
    settings: Settings
    spec: EngineSpec
    args: argparse.Namespace
    """`spec.options` as vLLM reads them."""
    shape: ModelShape | None
    """None if only the cluster's nodes can read the model."""


def make_plan(settings: Settings, is_local: bool) -> Plan:
    gpus = machine.gpu_count() if settings.device == "auto" or is_local else 0
    on_cpu = settings.device == "cpu" or (settings.device == "auto" and not gpus)
    options = _engine_options(settings, on_cpu, gpus // settings.groups)
    args = vllm_options.parse(options)

    shape = _read_shape(args, is_local)
    is_moe = shape.experts > 0 if shape else args.enable_expert_parallel
    _check_parallelism(args, is_moe, on_cpu)
    spec = EngineSpec(
        options=_with_thinking_markers(options, args, settings.adaptive_compute.enabled),
        device="cpu" if on_cpu else "gpu",
        groups=settings.groups * (1 if is_moe else args.data_parallel_size),
        group_size=args.data_parallel_size if is_moe else 1,
        gpus_per_rank=0 if on_cpu else args.tensor_parallel_size * args.pipeline_parallel_size,
        scheduler=settings.scheduler,
        settings=settings.cluster,
    )
    settings.adaptive_compute.check_method()
    return Plan(settings, spec, args, shape)


def _engine_options(settings: Settings, on_cpu: bool, gpus_per_group: int) -> dict[str, Any]:
    options = {name: value for name, value in settings.engine.items() if value is not None}
    for advice, names in _NOT_OURS_TO_OBEY.items():
        for name in set(names.split()) & options.keys():
            raise SettingsError(f"engine.{name} is not supported: {advice}.")
    if settings.model is not None and options.setdefault("model", settings.model) != settings.model:
        raise SettingsError("model and engine.model differ. Give only one.")

    parsed = vars(vllm_options.parse(options))
    given = {name: parsed[name] for name in options if name in parsed}
    # Switches are kept as booleans, since "false" is true to whoever tests it.
    options |= {name: value for name, value in given.items() if isinstance(value, bool)}
    if "model" in options:
        return options
    has_deep_ep = not on_cpu and importlib.util.find_spec("deep_ep") is not None
    defaults = default_options(given, on_cpu=on_cpu, gpus=gpus_per_group, has_deep_ep=has_deep_ep)
    return defaults | options


def _read_shape(args: argparse.Namespace, is_local: bool) -> ModelShape | None:
    source = args.hf_config_path or args.model
    is_path = source.startswith(("/", ".", "~"))
    if "://" in source or (is_path and not is_local and not Path(source).exists()):
        return None
    if is_path and not Path(source).exists():
        raise SettingsError(f"model={source!r}: there is no such folder.")
    try:
        config = get_config(
            source,
            args.trust_remote_code,
            args.revision,
            args.code_revision,
            args.config_format,
            token=args.hf_token,
        )
    except Exception as error:  # From the Hub's client, its transport, transformers or vLLM.
        cause = " ".join(str(error).split())[:300]
        raise SettingsError(f"model={source!r} does not exist or cannot be read. {cause}") from None
    return ModelShape.of(config.get_text_config())


def _check_parallelism(args: argparse.Namespace, is_moe: bool, on_cpu: bool) -> None:
    # vLLM derives other settings from these before it checks them, and then blames those.
    for name in (*PARALLEL_SIZES, "max_num_seqs"):
        if (size := getattr(args, name)) is not None and size < 1:
            raise SettingsError(f"engine.{name}={size}: must be at least 1.")
    if args.enable_expert_parallel and not is_moe:
        raise SettingsError(
            f"engine.enable_expert_parallel needs experts, and {args.model} is a dense model."
        )
    if on_cpu:
        Microbatching.from_options(vars(args))
    else:
        check_gpu_options(vars(args))


def _with_thinking_markers(
    options: dict[str, Any], args: argparse.Namespace, loop_is_on: bool
) -> dict[str, Any]:
    """vLLM knows a model's markers only once a reasoning parser is named."""
    if args.reasoning_parser or args.structured_outputs_config.reasoning_parser:
        return options
    if (parser := reasoning_parser_for(args.tokenizer or args.model, args.revision)) is None:
        return options
    if loop_is_on:
        return options | {"reasoning_parser": parser}
    if args.reasoning_config is not None:
        return options
    # Markers alone: a request may ask for the loop, and responses stay those of `vllm serve`.
    return options | {"reasoning_config": {"reasoning_parser": parser}}
