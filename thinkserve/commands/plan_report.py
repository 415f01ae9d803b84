"""What `thinkserve serve --dry-run` prints."""

import shlex
from collections.abc import Iterator
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs

from deployments.engine import boot
from deployments.engine.spec import EngineSpec
from deployments.settings import vllm_options
from deployments.settings.plan import Plan

_SECRETS = ("api_key", "hf_token")
_LABEL_WIDTH = 18


def rows(plan: Plan) -> dict[str, list[str]]:
    """The rows for one kind of group. What concerns the whole server stands only in the first."""
    spec = plan.awake.spec
    most, slots = spec.settings.max_groups, spec.settings.probe_slots
    groups = f"{spec.groups}" + (f", growing to {most}" if most > spec.groups else "")
    groups = f"0 while idle, and awake {groups}" if plan.sleeps else groups
    sizes = {
        "Ranks": [f"{spec.group_size} in each group, {spec.ranks} in all"],
        "GPUs": [_gpus(plan.awake)],
    }
    engines = {
        "vLLM options": list(_options(plan)),
        "Scheduler": [f"live, with {slots} more slots for probes"],
        "Set for each rank": list(_placement(plan)),
    }
    if spec.role == "prefill":
        prompts = f"for prompts with {plan.settings.prefill.min_tokens:,} or more uncached tokens"
        return {"Prefill groups": [groups, prompts], **sizes, **engines, "Scheduler": ["live"]}
    return {
        "Served as": [", ".join(plan.args.served_model_name)] if plan.name else [],
        "Model": [plan.args.model],
        "Decode groups" if plan.prefill else "Groups": [groups],
        **sizes,
        "Reasoning parser": [_parser(plan)],
        "Adaptive compute": list(_adaptive_compute(plan)),
        "Tenants": [] if plan.name else list(tenants(plan)),
        **engines,
    }


def table(labelled: dict[str, list[str]]) -> str:
    return "\n".join(
        f"{'' if index else label:{_LABEL_WIDTH}} {line}"
        for label, lines in labelled.items()
        for index, line in enumerate(lines)
    )


def _gpus(plan: Plan) -> str:
    spec = plan.spec
    if spec.device == "cpu":
        return "none: the engines run on the CPU"
    nodes = f" over {spec.rank.nnodes} nodes" if spec.rank.nnodes > 1 else ""
    return f"{spec.gpus_per_rank} for each rank{nodes}, {spec.gpus} in all"


def _parser(plan: Plan) -> str:
    thinking = plan.thinking
    markers = ", thinking from {!r} to {!r}".format(*thinking.markers) if thinking.markers else ""
    return (thinking.parser or "none") + markers


def _adaptive_compute(plan: Plan) -> Iterator[str]:
    early_exit, thinking = plan.settings.adaptive_compute, plan.thinking
    if not early_exit.enabled:
        yield "off" if thinking.why_off else "off, unless a request asks for it"
    elif thinking.why_off:
        yield thinking.why_off
    else:
        yield f"on: method {early_exit.method}, effort {early_exit.effort}"
        yield from filter(None, [thinking.note])


def tenants(plan: Plan) -> Iterator[str]:
    gateway = plan.settings.gateway
    if gateway.tenants_file:
        count = "those" if plan.tenants is None else plan.tenants
        yield f"on: {count} in {gateway.tenants_file}, and a request needs a key"
    if gateway.tenant_header:
        yield f"on: named by the header {gateway.tenant_header}, which a trusted proxy must set"


def _options(plan: Plan) -> Iterator[str]:
    for name, value in _rank_options(plan.spec).items():
        shown = "HIDDEN" if name in _SECRETS and not isinstance(value, bool) else value
        if words := vllm_options.command_line({name: shown}):
            yield shlex.join(words)


def _rank_options(spec: EngineSpec) -> dict[str, Any]:
    options = spec.options | {"data_parallel_size": spec.group_size}
    try:
        given = vars(AsyncEngineArgs.from_cli_args(vllm_options.parse(options)))
        final = vars(boot.engine_args(spec.rank, {"data_parallel_size": spec.group_size}))
    except Exception:  # The error that is printed after the plan gives the reason.
        return options
    if final["enable_dbo"]:  # vLLM is given two microbatches as --enable-dbo only.
        del final["ubatch_size"]
        options.pop("ubatch_size", None)
    scalars = {name: value for name, value in final.items() if isinstance(value, str | int)}
    return options | {name: value for name, value in scalars.items() if value != given[name]}


def _placement(plan: Plan) -> Iterator[str]:
    if plan.spec.device == "gpu":
        yield "--device-ids: the GPUs that Ray gives it"
    if plan.spec.group_size > 1:
        yield "--data-parallel-rank, --data-parallel-address and --data-parallel-rpc-port"
    if plan.spec.rank.nnodes > 1:
        yield "--node-rank, --master-addr and --master-port, on each of its nodes"
    if plan.spec.role != "both":
        yield "the host and port of NIXL's side channel"
