"""The Gateway deployment."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import ray
from pydantic import SecretStr, TypeAdapter
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp
from vllm import envs

from cluster import autoscaling
from cluster.config import ADAPTIVE_COMPUTE, ENGINE, GATEWAY, PREFILL_ENGINE, deployment_name
from cluster.routing.pool import EnginePool
from cluster.transport import discovery
from cluster.transport.fleet import Fleet
from deployments.controller.adapters.service import ADAPTERS
from deployments.controller.joining import join
from deployments.gateway import admin_key, ingress, pod_port, shared_port
from deployments.gateway.all_ranks import AllRanks
from deployments.gateway.assembly import Assembly, api_keys
from deployments.gateway.catalog import Model, ModelApp
from deployments.gateway.config import GatewaySettings
from deployments.gateway.dispatch import Dispatcher
from deployments.gateway.gcs_watch import watch_gcs
from deployments.gateway.http.listener import KEEP_ALIVE_S, Listener, shedding_connections
from deployments.gateway.http.reporting.peers import Peers
from deployments.gateway.ingress import Greeting
from deployments.gateway.model_keeper import ModelKeeper
from deployments.gateway.serve_watch import watch_starts
from deployments.gateway.spec import GatewaySpec, ModelSpec
from deployments.patches import ray_start
from deployments.patches.serve_wake import NeedReporter, start_statuses
from deployments.replica import starting, stop_preempting
from deployments.settings import vllm_options

logger = logging.getLogger("ray.serve")


_MODELS = TypeAdapter(list[ModelSpec])


class Gateway:
    _parts: Assembly | None = None

    async def __init__(  # type: ignore[misc]
        self,
        spec: GatewaySpec,
        builder_admin_key: SecretStr,
        *,
        models: list[ModelSpec],
        controller: DeploymentHandle,
        reached_over_links: object,
    ) -> None:
        """`models` are those under `models`, as they were when this replica was started."""
        self._controller, self._capacity = controller, spec.settings.streams_per_replica
        with starting():
            key = admin_key.from_environment() or builder_admin_key.get_secret_value()
            gateways = discovery.follow(GATEWAY)
            peers = Peers(discovery.replica_id(), gateways)
            parts = Assembly(spec, controller, key, peers)
            self._catalog, self._build, self._close = parts.catalog, parts.build, parts.close
            self._member = await peers.offer(discovery.node_ip())
            await parts.start()
            self._keeper = ModelKeeper(parts.catalog, _connect, self._start, self._disconnect)
            if only := spec.only_model and _connect(spec.only_model):
                self._member = replace(self._member, config_hash=only.spec.routing.config_hash)
                parts.catalog.wanted[""] = only
                only.app = await self._start(only)
            else:
                self._keeper.update(models)
                self._watching = asyncio.create_task(watch_starts(parts.catalog, start_statuses))
                await self._keeper.wait_for_those_that_are_up()
            if any(model.args.enable_lora for model in parts.catalog):
                await join(controller, ADAPTERS, self._member)
            self._app = parts.open()
        stop_preempting()
        self._drain = parts.drain
        self._gcs_watch = asyncio.create_task(watch_gcs(self._drain))
        if parts.tenancy:
            await parts.tenancy.catch_up()
        self._parts, self._settings = parts, spec.settings
        self._way_in = await self._choose_way_in(spec.settings, gateways)
        envs.enable_envs_cache()  # vLLM would read its variables anew for each request.
        logger.info("thinkserve is ready to serve %s. %s", self._names(), self._way_in)

    async def reconfigure(self, config: dict[str, Any]) -> None:
        """Serve's `user_config`, which only a server with a `models` section has."""
        if not self._catalog.only:
            self._keeper.update(_MODELS.validate_python(config["models"]))

    async def greeting(self, started: Sequence[str] = ()) -> Greeting:
        """It waits until the `started` models are served, and is then about the first of them."""
        assert self._parts is not None
        models = [model for model in self._catalog if not model.name or model.name in started]
        await asyncio.gather(*(model.is_settled.wait() for model in models if model.name))
        failures = {model.name: model.failure for model in models if model.failure}
        first = next((model for model in models if model.app), None)
        name, can_chat = "", True
        if first and first.app:
            name, can_chat = first.name or first.args.model, first.app.can_chat
        needs_key, settings = bool(api_keys(self._parts.args)), self._settings
        tenants = settings.tenants_file, settings.tenant_header
        return Greeting(name, self._way_in, needs_key, can_chat, *tenants, failures)

    async def check_health(self) -> None:
        """Where `vllm serve` would exit, Serve replaces the replica, unless others need it."""
        for model in list(self._catalog.wanted.values()):
            try:
                if model.app:
                    await model.app.front_end.check_health()
            except Exception:
                if self._catalog.only:
                    raise
                logger.exception("The front end of %s has failed, and starts again.", model.name)
                self._keeper.restart(model)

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
        if self._parts:
            await self._parts.responses.close()
        if self._parts and self._parts.tenancy:
            await self._parts.tenancy.close()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    def _demand(self) -> float:
        streams = sum(app.front_end.get_num_unfinished_requests() for app in self._catalog.apps())
        return streams / self._capacity

    def _names(self) -> str:
        return ", ".join(model.name or model.args.model for model in self._catalog)

    async def _start(self, model: Model) -> ModelApp:
        app, config_hash = await self._build(model), model.spec.routing.config_hash
        member = replace(self._member, model=model.name, config_hash=config_hash)
        await join(self._controller, GATEWAY, member)
        # Otherwise the first requests would be served without the loop.
        await cast(Dispatcher, model.source).wait_for_a_loop()
        return app

    def _disconnect(self, model: Model) -> None:
        cast(Dispatcher, model.source).close()
        self._close(model)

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


def _connect(spec: ModelSpec) -> Model:
    def follow(kind: str) -> Fleet[Any]:
        return discovery.follow(deployment_name(kind, spec.name))

    args, routing = vllm_options.parse(spec.options), spec.routing
    args.data_parallel_size = spec.data_parallel_ranks
    pool = EnginePool(
        follow(ENGINE), routing.config_hash, routing.failover_wait_s, routing.by_cache
    )
    ranks = AllRanks(pool, follow(PREFILL_ENGINE) if spec.has_prefill_groups else None)
    source = Dispatcher(pool, follow(ADAPTIVE_COMPUTE), routing.config_hash)
    return Model(spec, args, ranks, source, NeedReporter(deployment_name(ENGINE, spec.name)))
