"""How the engines of prefill groups differ from those that decode."""

import argparse
from collections.abc import Iterator
from typing import Any

from deployments.engine import boot
from deployments.problems import Problems
from deployments.settings import Settings, engine_options, kv_transfer, prefill_names, vllm_options
from deployments.settings.defaults import prefill_threshold_within
from ubatch.config import NEVER
from ubatch.gpu.config import LOW_LATENCY_BUDGET, TWO_WAY_BACKENDS, uses_deep_ep
from ubatch.gpu.deepep_limits import HIGH_THROUGHPUT, LOW_LATENCY

Options = dict[str, Any]

# The events' ports are taken, and a prefill rank has no decodes to make room for.
_NEVER_INHERITED = ("kv_events_config", "prefill_schedule_interval")
_MICROBATCH_COUNT = ("ubatch_size", "enable_dbo")
_TOKENS_IN_A_STEP = (
    "max_num_batched_tokens",
    "max_num_scheduled_tokens",
    "long_prefill_token_threshold",
)
_SEQS_IN_A_STEP = ("max_num_seqs", "max_num_active_seqs")
_THRESHOLD = "dbo_prefill_token_threshold"


def own_options(settings: Settings, problems: Problems) -> Options:
    """`prefill.engine.*`, without the options that are added to `problems`."""
    found = Problems()
    options = engine_options.checked(settings.prefill.engine, found)
    problems.add_for_engine(*map(prefill_names.of_a_given_option, found.found))
    return options


def as_their_own(settings: Settings) -> Settings:
    """`settings` as if the prefill groups were the only ones."""
    cluster = settings.cluster.model_copy(
        update={"max_groups": max(settings.prefill.max_groups, 1), "probe_slots": 0}
    )
    # The other starting values are sizes, which were chosen for the engines that decode.
    scheduler = type(settings.scheduler)(policy=settings.scheduler.policy)
    changes = {"groups": settings.prefill.groups, "cluster": cluster, "scheduler": scheduler}
    return settings.model_copy(update=changes)


def gpus_of_a_decode_group(gpus: int, settings: Settings, given: Options, own: Options) -> int:
    """How many of a machine's `gpus` the default layout may give to each group that decodes."""
    decode, prefill = vllm_options.parse(given), _parsed(given, own)
    per_rank = boot.workers_per_rank(decode)
    to_prefill = settings.prefill.groups * boot.workers_per_rank(prefill)
    if "data_parallel_size" in own:
        return max(0, gpus - to_prefill * prefill.data_parallel_size) // settings.groups
    return gpus * per_rank // (settings.groups * per_rank + to_prefill)


def decode_options(given: Options, own: Options) -> Options:
    """`given` are the `engine` options, and `own` the prefill groups'."""
    args, options = vllm_options.parse(given), kv_transfer.with_connector(given, "decode")
    if not _uses(HIGH_THROUGHPUT, args) or "all2all_backend" in own:
        return options
    # Steps that are too large for low latency were meant for prompts, so only prefill keeps them.
    for name in (*_TOKENS_IN_A_STEP, *_SEQS_IN_A_STEP):
        if (getattr(args, name) or 0) > LOW_LATENCY_BUDGET:
            del options[name]
    budget = vllm_options.parse(options).max_num_batched_tokens or LOW_LATENCY_BUDGET
    return options | {"all2all_backend": LOW_LATENCY} | _threshold_within(budget, args)


def prefill_options(given: Options, own: Options, is_moe: bool) -> Options:
    decode, asked = vllm_options.parse(given), _parsed(given, own)
    options = dict(given)
    if uses_deep_ep(decode):
        del options["all2all_backend"]
        if uses_deep_ep(asked):
            options["all2all_backend"] = HIGH_THROUGHPUT
    for name in _not_inherited(decode, _parsed(options, own), own, is_moe):
        options = vllm_options.without(name, options)
    args = _parsed(options, own)
    if args.max_num_batched_tokens and _THRESHOLD not in own:
        options |= _threshold_within(args.max_num_batched_tokens, args)
    return kv_transfer.with_connector(vllm_options.overridden(options, own), "prefill")


def _not_inherited(
    decode: argparse.Namespace, prefill: argparse.Namespace, own: Options, is_moe: bool
) -> Iterator[str]:
    """The `engine` options that were chosen for a layout which the prefill groups do not have."""
    yield from _NEVER_INHERITED
    if not is_moe:
        yield "data_parallel_size"  # It would multiply `prefill.groups`.
    if boot.workers_per_rank(prefill) != boot.workers_per_rank(decode):
        yield "nnodes"
    if _uses(LOW_LATENCY, decode) and not _uses(LOW_LATENCY, prefill):
        yield from (*_TOKENS_IN_A_STEP, _THRESHOLD)
    if own.keys() & set(_MICROBATCH_COUNT) or _overlap(decode) != _overlap(prefill):
        yield from _MICROBATCH_COUNT


def _overlap(args: argparse.Namespace) -> tuple[bool, ...]:
    """What decides whether microbatches can run."""
    has_all_to_all = args.data_parallel_size > 1 and args.enable_expert_parallel
    return (
        has_all_to_all,
        has_all_to_all or args.tensor_parallel_size > 1,
        args.all2all_backend in TWO_WAY_BACKENDS,
        args.pipeline_parallel_size == 1,
    )


def _threshold_within(budget: int, args: argparse.Namespace) -> Options:
    splits = args.enable_dbo or args.ubatch_size > 1
    is_out_of_reach = splits and budget < args.dbo_prefill_token_threshold < NEVER
    return {_THRESHOLD: prefill_threshold_within(budget)} if is_out_of_reach else {}


def _uses(backend: str, args: argparse.Namespace) -> bool:
    return uses_deep_ep(args) and args.all2all_backend == backend


def _parsed(options: Options, own: Options) -> argparse.Namespace:
    return vllm_options.parse(vllm_options.overridden(options, own))


def mismatches(given: Options, own: Options) -> Iterator[str]:
    """The prefill groups' options that must be as in `engine`, and are not."""
    decode, prefill = vllm_options.parse(given), _parsed(given, own)
    for args in (decode, prefill):
        (args.speculative_config or {}).pop("prefill_context_kv_only", None)  # It is for prefill.
        if args.kv_transfer_config:
            args.kv_transfer_config.engine_id = None  # Parsing makes one up.
    names = dict.fromkeys(key.partition(".")[0] for key in own)
    for name in (name for name in names if name not in prefill_names.options_that_may_differ()):
        if getattr(prefill, name) != getattr(decode, name):
            yield (
                f"prefill.engine.{name} cannot differ from engine.{name}. Prefill groups share "
                "their KV cache with the others, so they differ only in parallelism, scheduling, "
                f"memory and kernels. Set engine.{name}, which both kinds of group take."
            )
