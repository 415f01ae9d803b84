"""The four deployments: their resources, their scaling, and what each is given.

A redeploy replaces a deployment's replicas only if our code, their actor options or the
positional arguments of their constructor have changed. So give each only what it needs.
"""

from collections.abc import Sequence
from typing import Any

import ray
from pydantic import SecretStr
from pydantic_core import to_jsonable_python
from ray import serve
from ray.serve import Application
from ray.serve.config import GangPlacementStrategy, GangSchedulingConfig

from cluster import autoscaling
from cluster.config import (
    ADAPTIVE_COMPUTE,
    CONTROLLER,
    ENGINE,
    GATEWAY,
    PREFILL_ENGINE,
    ClusterSettings,
    PrefillRouting,
    RoutingSpec,
    deployment_name,
    engine_kind,
)
from deployments.adaptive.deployment import AdaptiveCompute, AdaptiveSpec
from deployments.controller.adapters.service import AdapterSetup
from deployments.controller.deployment import ControlledModel, Controller, EngineLayout
from deployments.controller.resources import StartingValues
from deployments.engine.deployment import Engine
from deployments.engine.spec import EngineSpec, RankLimits
from deployments.gateway.deployment import Gateway
from deployments.gateway.spec import SERVER_OPTIONS, GatewaySpec, ModelSpec
from deployments.patches.serve_versions import with_version
from deployments.settings import vllm_options
from deployments.settings.plan import Plan
from deployments.versions import version_of

# Above zero, so that Ray keeps these replicas off a head that offers no CPUs. Small, so that two
# cores can hold the whole application.
_NOMINAL_CPUS = 0.05
_ADMIN_CALLS = 1024
_TRIES = 3
_MAY_HOLD_SECRETS = (
    *("api_key", "hf_token"),
    *("model_loader_extra_config", "kv_transfer_config", "ec_transfer_config"),
)
"""Ray's dashboard shows a `user_config`. A Gateway gets what it needs of these from an engine."""
_SHORTEST_WINDOW_S, _LONGEST_WINDOW_S = 3, 30


def bind(plans: Sequence[Plan], admin_key: str) -> Application:
    """`plans` has one for each model. They agree on all that concerns the server as a whole."""
    controller, linked = _controller(plans), []
    for plan in plans:
        all_ranks = _ranks_that_share_cores(plan, plans)
        engines = [_engines(each, plan.name, controller, all_ranks) for each in plan.roles]
        linked += [_adaptive_compute(plan, engines[0]), *engines]
    return _gateways(plans, SecretStr(admin_key), controller, linked)


def _ranks_that_share_cores(plan: Plan, plans: Sequence[Plan]) -> int:
    """No cores are kept free for other models that sleep."""
    others = (each for each in plans if each is not plan and each.spec.device == plan.spec.device)
    return sum(each.spec.ranks for model in (plan.awake, *others) for each in model.roles)


def _routing(spec: EngineSpec) -> RoutingSpec:
    return RoutingSpec(_hash_of(spec), spec.settings.failover_wait_s, spec.routes_by_cache)


def _hash_of(spec: EngineSpec) -> str:
    """A pool uses only engines with its hash. After a redeploy, others may run another model."""
    return version_of(spec.rank.options, spec.device, _runtime_env_with())


def _prefill_routing(plan: Plan) -> PrefillRouting | None:
    if plan.prefill is None:
        return None
    spec = plan.prefill.spec
    return PrefillRouting(
        config_hash=_hash_of(spec),
        min_tokens=plan.settings.prefill.min_tokens,
        by_cache=spec.routes_by_cache,
    )


def _controller(plans: Sequence[Plan]) -> Application:
    models = {plan.name: _controlled(plan) for plan in plans}
    deployment = serve.deployment(
        Controller,
        name=CONTROLLER,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_ADMIN_CALLS,
        **_shared_options(*plans),
    )
    return with_version(deployment, version_of(models)).bind(models)


def _controlled(plan: Plan) -> ControlledModel:
    settings, engines, prefill_start = plan.settings, {ENGINE: _layout_of(plan.spec)}, None
    if plan.prefill:
        engines[PREFILL_ENGINE] = _layout_of(plan.prefill.spec)
        prefill_start = plan.prefill.spec.scheduler
    start = StartingValues(
        settings.scheduler, settings.adaptive_compute, settings.autopilot, prefill_start
    )
    adapters = AdapterSetup.of(vllm_options.parse(plan.spec.options))
    token = plan.args.hf_token if _may_sleep(plan) else None
    hf_token = SecretStr(token) if isinstance(token, str) else None
    ack_timeout_s = settings.cluster.ack_timeout_s
    return ControlledModel(start, ack_timeout_s, engines, adapters, _may_sleep(plan), hf_token)


def _may_sleep(plan: Plan) -> bool:
    return plan.spec.groups == 0


def _layout_of(spec: EngineSpec) -> EngineLayout:
    gpus = spec.gpus
    return EngineLayout(_hash_of(spec), gpus, spec.rank.gpus_per_replica, spec.rank.gang_size)


def _engines(plan: Plan, model: str, controller: Application, all_ranks: int) -> Application:
    spec, cluster, config_hash = plan.spec, plan.spec.settings, _hash_of(plan.spec)
    actor: dict[str, Any] = {"num_cpus": _NOMINAL_CPUS}
    if spec.gpus_per_rank:
        actor = {
            "num_cpus": 1,
            "num_gpus": spec.rank.gpus_per_replica,
            "runtime_env": _runtime_env_with(RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1"),
        }
    nnodes, size = spec.rank.nnodes, spec.rank.gang_size
    how = GangPlacementStrategy.SPREAD if nnodes > 1 else GangPlacementStrategy.PACK
    gang = GangSchedulingConfig(gang_size=size, gang_placement_strategy=how) if size > 1 else None
    limits = RankLimits(
        queue_depth=cluster.queue_depth,
        stall_timeout_s=cluster.stall_timeout_s,
        prefill=_prefill_routing(plan),
    )
    deployment = serve.deployment(
        Engine,
        name=deployment_name(engine_kind(spec.role), model),
        ray_actor_options=actor,
        gang_scheduling_config=gang,
        user_config=limits,
        health_check_timeout_s=20,
        **_scaling(spec.ranks * nnodes, spec.max_ranks * nnodes, cluster),
        **_shared_options(plan),
    )
    return with_version(deployment, version_of(spec.rank, config_hash)).bind(
        spec.rank,
        config_hash,
        controller=controller,
        limits=limits,
        ranks=all_ranks,
        data_parallel_ranks=spec.data_parallel_ranks,
        model=model,
    )


def _adaptive_compute(plan: Plan, engines: Application) -> Application:
    settings, front, routing = plan.settings, plan.settings.gateway, _routing(plan.spec)
    spec = AdaptiveSpec(
        front.streams_per_replica, settings.adaptive_compute.enabled, plan.name, _may_sleep(plan)
    )
    deployment = serve.deployment(
        AdaptiveCompute,
        name=deployment_name(ADAPTIVE_COMPUTE, plan.name),
        max_surge_percent=100,
        ray_actor_options={"num_cpus": _NOMINAL_CPUS},
        **_scaling(front.replicas, front.max_replicas, settings.cluster),
        **_shared_options(plan),
    )
    return with_version(deployment, version_of(spec, routing)).bind(
        spec, routing, reached_over_links=engines
    )


def _gateways(
    plans: Sequence[Plan], admin_key: SecretStr, controller: Application, linked: list[Application]
) -> Application:
    first, front = plans[0], plans[0].settings.gateway
    options = {name: value for name, value in first.spec.options.items() if name in SERVER_OPTIONS}
    spec = GatewaySpec(options, front, only_model=None if first.name else _served(first))
    models = [_served(plan) for plan in plans if plan.name]
    deployment = serve.deployment(
        serve.ingress()(Gateway),
        name=GATEWAY,
        # In a redeploy, a new Gateway may wait for a new group. The old one must serve until then.
        max_surge_percent=100,
        ray_actor_options={
            "num_cpus": _NOMINAL_CPUS,
            # A second event loop would cost a thread switch for every token.
            "runtime_env": _runtime_env_with(RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD="0"),
        },
        # The Gateway's own limit must be hit first: it gives an OpenAI error, and exempts /health.
        max_ongoing_requests=2 * front.max_requests * len(plans) + _ADMIN_CALLS,
        # Running Gateways take a change of these, so no other model's streams are cut.
        user_config={"models": to_jsonable_python(models)} if models else None,
        max_queued_requests=front.max_requests,
        **_scaling(front.replicas, front.max_replicas, first.server_cluster or first.spec.settings),
        **_shared_options(*plans),
    )
    return with_version(deployment, version_of(spec, admin_key)).bind(
        spec, admin_key, models=models, controller=controller, reached_over_links=linked
    )


def _served(plan: Plan) -> ModelSpec:
    secrets = _MAY_HOLD_SECRETS if plan.name else ()
    options = plan.spec.options.items()
    shown = {name: value for name, value in options if name.partition(".")[0] not in secrets}
    return ModelSpec(
        to_jsonable_python(shown) if plan.name else shown,
        _routing(plan.spec),
        plan.settings.adaptive_compute.enabled,
        plan.settings.cluster.ack_timeout_s,
        plan.spec.data_parallel_ranks,
        has_prefill_groups=plan.prefill is not None,
        name=plan.name,
        may_sleep=_may_sleep(plan),
    )


def _shared_options(*plans: Plan) -> dict[str, Any]:
    most_at_once = max(max(plan.spec.groups, plan.settings.gateway.replicas) for plan in plans)
    return {
        "graceful_shutdown_timeout_s": max(each.settings.cluster.drain_timeout_s for each in plans),
        "graceful_shutdown_wait_loop_s": 0.5,
        # This bounds only a first start or a redeploy: Serve retries a restart for ever. It counts
        # the failures of all of a deployment's replicas or gangs together.
        "max_constructor_retry_count": _TRIES * most_at_once,
        "health_check_period_s": 2,
        "logging_config": {"enable_access_log": False},
    }


def _runtime_env_with(**variables: str) -> dict[str, Any]:
    """The application's `runtime_env`, which Serve gives only to deployments that name none."""
    inherited = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    return inherited | {"env_vars": inherited.get("env_vars", {}) | variables}


def _scaling(least: int, most: int, settings: ClusterSettings) -> dict[str, Any]:
    if most <= least:
        return {"num_replicas": least}
    # Serve averages the load over this window, which would otherwise outlast a short delay.
    window_s = min(max(settings.upscale_delay_s, _SHORTEST_WINDOW_S), _LONGEST_WINDOW_S)
    policy = autoscaling.POLICY if least else autoscaling.SLEEPING_POLICY
    return {
        "autoscaling_config": {
            "min_replicas": least,
            "max_replicas": most,
            "upscale_delay_s": settings.upscale_delay_s,
            "downscale_delay_s": settings.downscale_delay_s,
            "downscale_to_zero_delay_s": 0,  # The policy has waited by then.
            "look_back_period_s": window_s,
            "metrics_interval_s": window_s / 3,
            "policy": {"policy_function": policy},
        }
    }
