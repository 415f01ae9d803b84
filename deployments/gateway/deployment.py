"""The Gateway deployment."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

import ray
from pydantic import SecretStr
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp
from vllm import envs

from cluster import autoscaling
from cluster.config import ADAPTIVE_COMPUTE, ENGINE, GATEWAY, PREFILL_ENGINE, RoutingSpec
from cluster.routing.pool import EnginePool
from cluster.transport import discovery
from cluster.transport.fleet import Fleet
from deployments.controller.joining import join
from deployments.gateway import admin_key, ingress, pod_port, shared_port
from deployments.gateway.all_ranks import AllRanks
from deployments.gateway.assembly import api_keys, assemble
from deployments.gateway.config import GatewaySettings
from deployments.gateway.dispatch import Dispatcher
from deployments.gateway.gcs_watch import watch_gcs
from deployments.gateway.http.listener import KEEP_ALIVE_S, Listener, shedding_connections
from deployments.gateway.http.reporting.peers import Peers
from deployments.gateway.ingress import Greeting
from deployments.gateway.spec import GatewaySpec
from deployments.gateway.tenants.tenancy import Tenancy
from deployments.hub.waiting import wait_for_tokenizer
from deployments.patches import ray_start
from deployments.replica import starting, stop_preempting
from deployments.settings import vllm_options

logger = logging.getLogger("ray.serve")


class Gateway:
    _tenancy: Tenancy | None = None

    async def __init__(  # type: ignore[misc]
        self,
        spec: GatewaySpec,
        routing: RoutingSpec,
        builder_admin_key: SecretStr,
        *,
        controller: DeploymentHandle,
        reached_over_links: object,
    ) -> None:
        with starting():
            args, config_hash = vllm_options.parse(spec.options), routing.config_hash
            engines = discovery.follow(ENGINE)
            pool = EnginePool(engines, config_hash, routing.failover_wait_s, routing.by_cache)
            prefill = discovery.follow(PREFILL_ENGINE) if spec.has_prefill_groups else None
            ranks = AllRanks(pool, prefill)
            adaptive = discovery.follow(ADAPTIVE_COMPUTE)
            dispatcher = Dispatcher(pool, adaptive, config_hash)
            key = admin_key.from_environment() or builder_admin_key.get_secret_value()
            gateways = discovery.follow(GATEWAY)
            peers = Peers(discovery.replica_id(), gateways)
            args.data_parallel_size = spec.data_parallel_ranks
            await wait_for_tokenizer((await pool.vllm_config()).model_config)
            parts = await assemble(args, spec, dispatcher, ranks, controller, key, peers)
        stop_preempting()
        self._app, self._front_end, self._drain = parts.app, parts.front_end, parts.drain
        self._gcs_watch = asyncio.create_task(watch_gcs(self._drain))
        self._member = replace(await peers.offer(discovery.node_ip()), config_hash=config_hash)
        await join(controller, GATEWAY, self._member)
        if parts.tenancy:
            await parts.tenancy.catch_up()
        self._tenancy = parts.tenancy
        self._capacity = spec.settings.streams_per_replica
        # Wait for AdaptiveCompute, or the first requests would be served without the loop.
        await adaptive.wait_until(dispatcher.loop_replicas)
        way_in = await self._choose_way_in(spec.settings, gateways)
        tenants = spec.settings.tenants_file, spec.settings.tenant_header
        self._greeting = Greeting(
            args.model, way_in, bool(api_keys(args)), parts.can_chat, *tenants
        )
        envs.enable_envs_cache()  # vLLM would read its variables anew for each request.
        logger.info("thinkserve is ready to serve %s. %s", args.model, way_in)

    async def greeting(self) -> Greeting:
        return self._greeting

    async def check_health(self) -> None:
        """Where `vllm serve` would exit, Serve replaces the replica."""
        await self._front_end.check_health()

    async def drain(self, cut: bool) -> int:
        """Take no more requests, and return how many are open. With `cut`, end them."""
        self._drain.begin()
        if cut:
            self._drain.cut()
        return self._drain.open_requests

    async def record_replica_metadata(self) -> dict[str, Any]:
        return discovery.metadata_of(self._member)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve counts only the requests that come through its proxy."""
        return autoscaling.report(self._demand())

    async def __del__(self) -> None:
        """Serve calls this once the last request has ended."""
        if self._tenancy:
            await self._tenancy.close()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    def _demand(self) -> float:
        return self._front_end.get_num_unfinished_requests() / self._capacity

    async def _choose_way_in(self, settings: GatewaySettings, gateways: Fleet[Any]) -> str:
        """Has this Gateway listen if it may. Returns how requests come in, in words."""
        application, app = serve.get_replica_context().app_name, self._app
        if settings.may_be_several:
            app = shedding_connections(app, lambda: self._demand() >= 1)
        if bound := shared_port.gateway_socket(application):
            self._app = Listener(app, bound)
            return ingress.DIRECT
        if settings.ingress != "pod":
            return ingress.through_a_proxy()
        details = await asyncio.to_thread(ray_start.serve_details)
        if obstacle := pod_port.obstacle(details, application):
            return ingress.through_a_proxy(obstacle)
        port = pod_port.port_in(details, ray.get_runtime_context().get_node_id())
        keep_alive_s = details["http_options"].get("keep_alive_timeout_s") or KEEP_ALIVE_S
        self._app = listener = Listener(self._app, keep_alive_s=keep_alive_s)
        holding = pod_port.hold(port, listener, app, self._member, gateways)
        self._holding = asyncio.create_task(holding)
        return ingress.ON_THE_POD
