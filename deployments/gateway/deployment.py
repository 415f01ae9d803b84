"""The Gateway deployment."""

import logging
from typing import Any

from pydantic import SecretStr
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp
from vllm import envs

from cluster import autoscaling, vllm_options
from cluster.config import ADAPTIVE_COMPUTE, ENGINE, GATEWAY, EngineSpec
from cluster.replica import starting, stop_preempting
from cluster.routing.pool import EnginePool
from cluster.transport import discovery
from cluster.transport.handle import Handle
from deployments import admin_key
from deployments.gateway.assembly import api_keys, assemble
from deployments.gateway.dispatch import Dispatcher
from deployments.gateway.http.listener import Listener
from deployments.gateway.http.reporting.peers import Peers
from deployments.local import direct, ingress
from deployments.local.ready_message import Greeting
from deployments.settings import Settings

logger = logging.getLogger("ray.serve")


class Gateway:
    async def __init__(  # type: ignore[misc]
        self,
        spec: EngineSpec,
        settings: Settings,
        builder_admin_key: SecretStr,
        controller: DeploymentHandle,
        *_reached_over_links: object,
    ) -> None:
        with starting():
            args = vllm_options.parse(spec.options)
            wait_s, engines = spec.settings.failover_wait_s, discovery.follow(ENGINE)
            pool = EnginePool(engines, spec.config_hash, wait_s, spec.routes_by_cache)
            adaptive = discovery.follow(ADAPTIVE_COMPUTE)
            dispatcher = Dispatcher(pool, adaptive, spec.config_hash)
            key = admin_key.from_environment() or builder_admin_key.get_secret_value()
            peers = Peers(discovery.replica_id(), discovery.follow(GATEWAY))
            args.data_parallel_size = spec.data_parallel_ranks
            parts = await assemble(args, settings, dispatcher, pool, controller, key, peers)
        stop_preempting()
        self._app, self._front_end, self._drain = parts.app, parts.front_end, parts.drain
        self._member = await peers.offer(discovery.node_ip())
        await parts.loop.join(Handle(controller), self._member)
        self._capacity = settings.gateway.streams_per_replica
        # Wait for AdaptiveCompute, or the first requests would be served without the loop.
        await adaptive.wait_until(dispatcher.loop_replicas)
        way_in = ingress.describe(direct.is_direct(serve.get_replica_context().app_name))
        self._greeting = Greeting(args.model, way_in, bool(api_keys(args)), parts.can_chat)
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
        return autoscaling.report(self._front_end.get_num_unfinished_requests() / self._capacity)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        bound = direct.gateway_socket(serve.get_replica_context().app_name)
        return self._app if bound is None else Listener(self._app, bound)
