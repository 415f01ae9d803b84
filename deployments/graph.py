"""The four deployments: their resources, their scaling, and what each is given.

A redeploy replaces a deployment's replicas only if our code, their actor options or the
positional arguments of their constructor have changed. So give each only what it needs.
"""

from typing import Any

import ray
from pydantic import SecretStr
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
)
from deployments.adaptive.deployment import AdaptiveCompute, AdaptiveSpec
from deployments.controller.deployment import Controller, ControllerSpec, EngineLayout
from deployments.controller.resources import StartingValues
from deployments.engine.deployment import Engine
from deployments.engine.spec import EngineSpec, RankLimits
from deployments.gateway.deployment import Gateway
from deployments.gateway.spec import GatewaySpec
from deployments.patches.serve_versions import with_version
from deployments.settings.plan import Plan
from deployments.versions import version_of

# Above zero, so that Ray keeps these replicas off a head that offers no CPUs. Small, so that two
# cores can hold the whole application.
_NOMINAL_CPUS = 0.05
_ADMIN_CALLS = 1024
_TRIES = 3
_SHORTEST_WINDOW_S, _LONGEST_WINDOW_S = 3, 30


def bind(plan: Plan, admin_key: str) -> Application:
    spec = plan.spec
    routing = RoutingSpec(_hash_of(spec), spec.settings.failover_wait_s, spec.routes_by_cache)
    controller = _controller(plan)
    all_ranks = sum(each.spec.ranks for each in plan.roles)
    engines = [_engines(each, controller, all_ranks) for each in plan.roles]
    adaptive = _adaptive_compute(plan, routing, engines[0])
    return _gateways(plan, SecretStr(admin_key), routing, controller, adaptive, *engines)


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


def _controller(plan: Plan) -> Application:
    settings, engines, prefill_start = plan.settings, {ENGINE: _layout_of(plan.spec)}, None
    if plan.prefill:
        engines[PREFILL_ENGINE] = _layout_of(plan.prefill.spec)
        prefill_start = plan.prefill.spec.scheduler
    start = StartingValues(
        settings.scheduler, settings.adaptive_compute, settings.autopilot, prefill_start
    )
    spec = ControllerSpec(start, settings.cluster.ack_timeout_s, engines)
    deployment = serve.deployment(
        Controller,
        name=CONTROLLER,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_ADMIN_CALLS,
        **_shared_options(plan),
    )
    return with_version(deployment, version_of(spec)).bind(spec)


def _layout_of(spec: EngineSpec) -> EngineLayout:
    gpus = spec.gpus
    return EngineLayout(_hash_of(spec), gpus, spec.rank.gpus_per_replica, spec.rank.gang_size)


def _engines(plan: Plan, controller: Application, all_ranks: int) -> Application:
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
        name=PREFILL_ENGINE if spec.role == "prefill" else ENGINE,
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
    )


def _adaptive_compute(plan: Plan, routing: RoutingSpec, engines: Application) -> Application:
    settings, front = plan.settings, plan.settings.gateway
    spec = AdaptiveSpec(front.streams_per_replica, settings.adaptive_compute.enabled)
    deployment = serve.deployment(
        AdaptiveCompute,
        name=ADAPTIVE_COMPUTE,
        max_surge_percent=100,
        ray_actor_options={"num_cpus": _NOMINAL_CPUS},
        **_scaling(front.replicas, front.max_replicas, settings.cluster),
        **_shared_options(plan),
    )
    return with_version(deployment, version_of(spec, routing)).bind(
        spec, routing, reached_over_links=engines
    )


def _gateways(
    plan: Plan,
    admin_key: SecretStr,
    routing: RoutingSpec,
    controller: Application,
    *reached_over_links: Application,
) -> Application:
    settings, front = plan.settings, plan.settings.gateway
    spec = GatewaySpec(
        plan.spec.options,
        front,
        settings.adaptive_compute.enabled,
        settings.cluster.ack_timeout_s,
        plan.spec.data_parallel_ranks,
        has_prefill_groups=plan.prefill is not None,
    )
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
        max_ongoing_requests=2 * front.max_requests + _ADMIN_CALLS,
        max_queued_requests=front.max_requests,
        **_scaling(front.replicas, front.max_replicas, settings.cluster),
        **_shared_options(plan),
    )
    return with_version(deployment, version_of(spec, routing, admin_key)).bind(
        spec, routing, admin_key, controller=controller, reached_over_links=reached_over_links
    )


def _shared_options(plan: Plan) -> dict[str, Any]:
    most_at_once = max(plan.spec.groups, plan.settings.gateway.replicas)
    return {
        "graceful_shutdown_timeout_s": plan.settings.cluster.drain_timeout_s,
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
    return {
        "autoscaling_config": {
            "min_replicas": least,
            "max_replicas": most,
            "upscale_delay_s": settings.upscale_delay_s,
            "downscale_delay_s": settings.downscale_delay_s,
            "look_back_period_s": window_s,
            "metrics_interval_s": window_s / 3,
            "policy": {"policy_function": autoscaling.POLICY},
        }
    }
