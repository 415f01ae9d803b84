"""Resolve the settings into what each deployment is given, or refuse them by name."""

import argparse
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm.transformers_utils.config import get_config

from cluster.config import ClusterSettings, Role
from deployments.adaptive.startup.thinking import Thinking, engine_conflict, plan_thinking
from deployments.engine import boot
from deployments.engine.spec import EngineSpec
from deployments.hub.repos import without_weights
from deployments.hub.waiting import ModelUnavailable, wait_for_files
from deployments.local import machine
from deployments.problems import Problems, SettingsError
from deployments.settings import (
    Settings,
    engine_options,
    kv_transfer,
    prefill,
    prefill_names,
    readings,
    vllm_options,
)
from deployments.settings.model_shape import ModelShape
from deployments.settings.readings import Reading
from deployments.settings.tenants import review_tenants
from deployments.settings.wide_ranks import wide_rank_problems
from ubatch.config import Microbatching
from ubatch.gpu.config import option_problems

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    """In a plan for prefill groups, `groups`, `cluster` and `scheduler` are theirs."""
    spec: EngineSpec
    args: argparse.Namespace
    """`spec.options` as vLLM reads them."""
    shape: ModelShape | None
    """None if only the cluster's nodes can read the model."""
    thinking: Thinking
    tenants: int | None = None
    """How many the tenants file has. None if there is no file, or it was not read here."""
    name: str = ""
    """Its key under `models`, if there is such a section."""
    server_cluster: ClusterSettings | None = None
    """The `cluster` settings beside `models`, by which the Gateways scale."""
    is_recalled: bool = False
    """Whether the model cannot be read now, and is planned from what an earlier deploy read."""
    prefill: "Plan | None" = None
    """The plan for the prefill groups, if there are any. This one is then for those that decode."""

    @property
    def roles(self) -> "tuple[Plan, ...]":
        """The plan for each kind of group, those that decode first."""
        return (self, self.prefill) if self.prefill else (self,)

    @property
    def sleeps(self) -> bool:
        return self.spec.groups == 0

    @property
    def awake(self) -> "Plan":
        """A model that sleeps wakes with one group."""
        return replace(self, spec=replace(self.spec, groups=1)) if self.sleeps else self

    @property
    def gpus(self) -> int:
        return sum(each.spec.gpus for each in self.roles)


def draft_plan(
    settings: Settings, is_local: bool, problems: Problems, may_use_deep_ep: bool, name: str = ""
) -> Plan:
    """Plan with the settings that are valid, and add the others to `problems`.

    `may_use_deep_ep` concerns only the default model's options. `name` is a key under `models`.
    """
    gateway, tenants = review_tenants(settings.gateway, is_local, problems)
    settings = settings.model_copy(update={"gateway": gateway})
    gpus = machine.gpu_count() if settings.device == "auto" or is_local else 0
    on_cpu = settings.device == "cpu" or (settings.device == "auto" and not gpus)
    options = engine_options.valid_options(settings, problems)
    has_prefill = settings.prefill.groups > 0
    own = prefill.own_options(settings, problems) if has_prefill else {}
    if "model" not in options:
        share = gpus // settings.groups
        if has_prefill:
            share = prefill.gpus_of_a_decode_group(gpus, settings, options, own)
        options = engine_options.with_default_model(options, on_cpu, share, may_use_deep_ep)
    given = options
    if has_prefill:
        problems.add_for_engine(*kv_transfer.conflicts_in(given), *prefill.mismatches(given, own))
        options = prefill.decode_options(given, own)
    args = vllm_options.parse(options)

    key = readings.key_of(options, settings.adaptive_compute.enabled) if name else None
    (shape, thinking), is_recalled = _read_or_recall(settings, args, is_local, key, problems)
    role: Role = "decode" if has_prefill else "both"
    spec = _checked_spec(settings, options, args, shape, thinking, on_cpu, role, problems)
    with problems.collecting():
        settings.adaptive_compute.check_method()
    if settings.adaptive_compute.enabled and (conflict := engine_conflict(args)):
        problems.add(conflict)
    plan = Plan(settings, spec, args, shape, thinking, tenants, name, is_recalled=is_recalled)
    return replace(plan, prefill=_prefill_plan(plan, given, own, problems)) if has_prefill else plan


def _read_or_recall(
    settings: Settings,
    args: argparse.Namespace,
    is_local: bool,
    key: str | None,
    problems: Problems,
) -> tuple[Reading, bool]:
    """What the model's files say, and whether that is only recalled from an earlier deploy."""
    earlier = readings.recall(key) if key else None
    found = Problems() if earlier else problems
    before, reading = len(found.found), Reading(None, Thinking())
    try:
        wait_for_files(without_weights(args), args.hf_token, may_wait=not earlier)
        reading = reading._replace(shape=_read_shape(args, is_local))
    except (ModelUnavailable, SettingsError) as error:
        found.add_for_engine(str(error))
    else:
        # A bad option has been reported, and would only make this fail in a second way.
        with found.collecting() if found.engine_is_valid else suppress(Exception):
            thinking = plan_thinking(args, settings.adaptive_compute.enabled)
            reading = reading._replace(thinking=thinking)
    if earlier and (found.found or (earlier.shape and not reading.shape)):
        why = " ".join(found.found) or "Its folder is not there."
        logger.warning("%s is planned as it was in an earlier deploy. %s", args.model, why)
        return earlier, True
    if key and found.engine_is_valid and len(found.found) == before:
        readings.remember(key, reading)
    return reading, False


def _prefill_plan(
    decode: Plan, given: dict[str, Any], own: dict[str, Any], problems: Problems
) -> Plan:
    """`given` are the `engine` options, and `own` those under `prefill.engine`."""
    settings, shape = prefill.as_their_own(decode.settings), decode.shape
    options = prefill.prefill_options(given, own, _is_moe(shape, decode.args))
    args, on_cpu = vllm_options.parse(options), decode.spec.device == "cpu"
    if problems.engine_is_valid:
        problems.add_for_engine(*kv_transfer.layout_problems(decode.args, args, shape))
    with prefill_names.problems_of("prefill", problems) as found:
        spec = _checked_spec(
            settings, options, args, shape, decode.thinking, on_cpu, "prefill", found
        )
    return replace(decode, settings=settings, spec=spec, args=args)


def _checked_spec(
    settings: Settings,
    options: dict[str, Any],
    args: argparse.Namespace,
    shape: ModelShape | None,
    thinking: Thinking,
    on_cpu: bool,
    role: Role,
    problems: Problems,
) -> EngineSpec:
    is_moe = _is_moe(shape, args)
    if args.enable_expert_parallel and not is_moe:
        problem = f"engine.enable_expert_parallel needs experts, and {args.model} is a dense model."
        problems.add_for_engine(problem)
        options["enable_expert_parallel"] = args.enable_expert_parallel = False
    if problems.engine_is_valid:
        problems.add_for_engine(*_parallelism_problems(args, shape, on_cpu))

    may_probe = settings.adaptive_compute.enabled or thinking.markers is not None
    options = options | thinking.options
    for name, value in engine_options.better_defaults(args, on_cpu, may_probe).items():
        options.setdefault(name, value)
    groups_in_one, cluster = 1 if is_moe else args.data_parallel_size, settings.cluster
    if settings.groups == 0 and cluster.max_groups < groups_in_one:
        cluster = cluster.model_copy(update={"max_groups": groups_in_one})
    return EngineSpec(
        options=options,
        device="cpu" if on_cpu else "gpu",
        groups=settings.groups * groups_in_one,
        group_size=args.data_parallel_size if is_moe else 1,
        gpus_per_rank=0 if on_cpu else boot.workers_per_rank(args),
        scheduler=settings.scheduler,
        settings=cluster,
        role=role,
    )


def _is_moe(shape: ModelShape | None, args: argparse.Namespace) -> bool:
    return shape.experts > 0 if shape else args.enable_expert_parallel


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


def _parallelism_problems(
    args: argparse.Namespace, shape: ModelShape | None, on_cpu: bool
) -> Iterator[str]:
    yield from wide_rank_problems(args)
    # Load balancing adds redundant experts, whose number vLLM chooses later.
    experts = shape.experts if shape and not args.enable_eplb else 0
    yield from (
        Microbatching.problems(vars(args)) if on_cpu else option_problems(vars(args), experts)
    )
