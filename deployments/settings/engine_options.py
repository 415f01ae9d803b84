"""From the user's `engine` settings to the options that every rank's vLLM gets."""

import argparse
import os
from itertools import starmap
from typing import Any

from vllm.entrypoints.common.cli_args import validate_parsed_serve_args
from vllm.exceptions import VLLMError

from deployments.local import machine
from deployments.problems import Problems, SettingsError, explain
from deployments.settings import Settings, front_end_flags, vllm_options
from deployments.settings.defaults import default_options

PARALLEL_SIZES = (
    "data_parallel_size",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
)
_SIZES = (*PARALLEL_SIZES, "nnodes", "max_num_seqs", "max_num_batched_tokens")


def valid_options(settings: Settings, problems: Problems) -> dict[str, Any]:
    """The user's own options, without those that are added to `problems`."""
    given = ({"model": settings.model} if settings.model else {}) | settings.engine
    if settings.model not in (None, given.get("model")):
        problems.add("model and engine.model differ. Give only one.")
    options = checked(given, problems)
    args = vllm_options.parse(options)
    problems.add(*front_end_flags.problems_with(args))
    try:
        validate_parsed_serve_args(args)
    except (TypeError, ValueError, VLLMError) as error:
        problems.add_for_engine(*explain(error))
    return options


def checked(given: dict[str, Any], problems: Problems) -> dict[str, Any]:
    """The options that are valid when taken one by one, under their own names."""
    options: dict[str, Any] = {}
    for keys in vllm_options.by_option(given):
        try:
            options |= _to_keep(dict(starmap(vllm_options.normalized, keys.items())), problems)
        except SettingsError as error:
            problems.add_for_engine(*error.problems)
    return options


def _to_keep(keys: dict[str, Any], problems: Problems) -> dict[str, Any]:
    """What to keep of one option, which is given whole or as the dotted keys of its JSON."""
    name = next(iter(keys)).partition(".")[0]
    value = getattr(vllm_options.parse(keys), name)
    if name in front_end_flags.REFUSED:
        if value != vllm_options.parser().get_default(name):
            problems.add(f"engine.{name} is not supported: {front_end_flags.REFUSED[name]}.")
        return {}
    # vLLM derives other settings from these before it checks them, and then blames those.
    if name in _SIZES and value is not None and value < 1:
        raise SettingsError(f"engine.{name}={value}: must be at least 1.")
    is_blank_key = name == "api_key" and keys[name] is not None and not any(value or ())
    if is_blank_key and not os.environ.get("VLLM_API_KEY"):
        # `--api-key "$UNSET"` must not open the server to everyone.
        raise SettingsError("engine.api_key is blank. Give a key, or leave the option out.")
    if name == "served_model_name":  # It may be blank, as from `--served-model-name "$UNSET"`.
        names = [each for each in value or () if each and each.strip()]
        return keys if names == value else {name: names}
    return keys


def with_default_model(
    options: dict[str, Any], on_cpu: bool, gpus: int, may_use_deep_ep: bool
) -> dict[str, Any]:
    """`gpus` is how many of this machine's a group may take."""
    parsed = vars(vllm_options.parse(options))
    given = {name: parsed[name] for name in options if name in parsed}
    if on_cpu or not gpus:
        return default_options(given, on_cpu=on_cpu, gpus=gpus, has_deep_ep=False) | options
    defaults = default_options(
        given,
        on_cpu=False,
        gpus=gpus,
        has_deep_ep=may_use_deep_ep and machine.can_run_deep_ep(gpus),
        gpu_gib=machine.gpu_memory_bytes() / 2**30,
    )
    return defaults | options


def better_defaults(args: argparse.Namespace, on_cpu: bool, may_probe: bool) -> dict[str, Any]:
    """Options to go under the user's, where vLLM's own default does not suit thinkserve."""
    options: dict[str, Any] = {}
    if may_probe:
        # Otherwise a sliding-window or hybrid model prefills the thinking again for each probe.
        options["prefix_cache_retention_interval"] = "None"
    if args.enable_expert_parallel and not on_cpu:
        options["enable_ep_weight_filter"] = True  # Otherwise each rank reads every expert.
    if args.enable_lora and args.max_cpu_loras != 1:
        # A replaced adapter's two versions must share a batch. Whether adapters can be replaced is
        # not known here, as vLLM's switch may be set only on the replicas' nodes.
        options["max_loras"] = 2
    return options
