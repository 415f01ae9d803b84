"""Put a Gateway's parts together. Nothing here needs Ray to be running."""

import argparse
from collections.abc import Iterator
from copy import copy
from typing import Any

from fastapi import FastAPI
from prometheus_client.registry import Collector
from starlette.middleware import Middleware
from starlette.types import ASGIApp
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from cluster.transport.handle import Handle
from deployments.gateway.catalog import Catalog, Model, ModelApp
from deployments.gateway.engine_config import config_of
from deployments.gateway.http.adapter_routes import add_adapter_routes
from deployments.gateway.http.drain import Drain
from deployments.gateway.http.errors import unify_vllms_503s
from deployments.gateway.http.guard import Guard
from deployments.gateway.http.intake import add_intake
from deployments.gateway.http.keep_alive import DEFAULT_INTERVAL_S, KeepAlive
from deployments.gateway.http.model_router import ModelRouter
from deployments.gateway.http.mounting import (
    behind_vllms_middleware,
    take_middleware,
    under_root_path,
)
from deployments.gateway.http.operator_app import build_operator_app
from deployments.gateway.http.reporting.access_log import AccessLog
from deployments.gateway.http.reporting.model_state import StateSeries
from deployments.gateway.http.reporting.observer import Observer
from deployments.gateway.http.reporting.peers import Peers
from deployments.gateway.http.reporting.tenants import TenantSeries
from deployments.gateway.http.tenant_gate import TenantGate
from deployments.gateway.openai import tenant_hooks
from deployments.gateway.openai.app import build_app_with_no_model, build_openai_app
from deployments.gateway.openai.front_end import process_steps_whole
from deployments.gateway.openai.pacing import ChunkBudget
from deployments.gateway.openai.unfinished_thinking import ThinkingMarkers
from deployments.gateway.openai.usage import UsageReporter
from deployments.gateway.responses.stored import StoredResponses
from deployments.gateway.spec import GatewaySpec
from deployments.gateway.tenants.tenancy import NoTenants, Tenancy, has_tenants
from deployments.hub.waiting import wait_for_tokenizer
from deployments.settings import vllm_options


class Assembly:
    """Call `start`, then `build` for an only model, and then `open`. Other models may follow."""

    drain: Drain

    def __init__(self, spec: GatewaySpec, controller: Any, admin_key: str, peers: Peers) -> None:
        """`controller` is a Serve handle."""
        process_steps_whole()
        self.args = vllm_options.parse(spec.options)
        self.catalog = Catalog()
        self.tenancy: Tenancy | None = None
        self._spec, self._controller, self._admin_key = spec, controller, admin_key
        self.responses = StoredResponses(spec.settings, peers)
        self._peers = peers
        self._chunks = ChunkBudget(spec.settings.chunks_per_s)
        self._middleware: list[Middleware] = []
        """vLLM's layers, which are the same for every model."""
        peers.own.of_models = self._series_of_models

    async def start(self) -> None:
        peers, settings, keys = self._peers, self._spec.settings, api_keys(self.args)
        if has_tenants(settings, len(keys)):
            self.tenancy = Tenancy(settings, keys, peers.others, Handle(self._controller))
            await self.tenancy.start()
            self.catalog.has_tenants = True
            peers.endpoint.also_serve(self.tenancy.limits)
            peers.own.include(TenantSeries(self.tenancy))
        peers.endpoint.also_serve(self.tenancy or NoTenants())
        peers.endpoint.also_serve(self.catalog)

    async def build(self, model: Model) -> ModelApp:
        """May wait for the model's first engine. Afterwards, the Controller can reach the app."""
        config = await config_of(model, Handle(self._controller))
        await wait_for_tokenizer(config.model_config)
        settings, usage = self._spec.settings, UsageReporter(model.ranks.decode)
        behind = model.source, model.ranks, model.engines
        api = await build_openai_app(
            model.args, model.spec, config, settings, *behind, usage, self._chunks
        )
        loop, front_end = api.state.live_loop, api.state.engine_client
        front_end.count_background_refusal = self._peers.own.background_refusals.inc
        add_intake(api, settings)
        self.responses.store_for(api)
        if self.tenancy:
            tenant_hooks.install(api.state)
            directory = self.tenancy.directory
            loop.listed_tenants = lambda: map(directory.tenant, directory.names)
        model.adapters.fill(api.state.openai_serving_models.lora_requests)
        unify_vllms_503s(api)
        self._leave_to_the_guard(api)
        self._peers.endpoint.by_model[model.name] = loop
        # A tokenizer with no such attribute, as Mistral's, formats chats in code.
        template = getattr(front_end.renderer.tokenizer, "chat_template", True)
        markers = ThinkingMarkers.of(front_end.vllm_config) if self.tenancy else None
        can_chat = bool(model.args.chat_template or template)
        return ModelApp(model.served_names[0], api, front_end, loop, usage, markers, can_chat)

    def close(self, model: Model) -> None:
        """Let go of a model that a redeploy has changed or removed."""
        if model.name not in self.catalog.wanted:
            self._peers.endpoint.by_model.pop(model.name, None)
        model.ranks.close()

    def open(self) -> ASGIApp:
        """The app that takes every request."""
        args, peers, only = self.args, self._peers, self.catalog.only
        if only and only.app:
            front = only.app.api
        else:
            self._leave_to_the_guard(front := build_app_with_no_model(args))
        if self.responses.is_on or not only:
            self.responses.serve_from(front)
        operator_app = build_operator_app(self.catalog, self._controller, peers, self.tenancy)
        operator_app.state = front.state
        add_adapter_routes(operator_app, front, self.catalog, Handle(self._controller))
        guard = Guard(
            ModelRouter(self.catalog, front, self._spec.settings),
            operator_app,
            api_keys=api_keys(args),
            admin_key=self._admin_key,
            limits=self._spec.settings,
            tenants=TenantGate(self.tenancy) if self.tenancy else None,
        )
        drain = self.drain = Drain(behind_vllms_middleware(guard, self._middleware, front))
        peers.own.count_open = lambda: drain.open_requests
        observed = Observer(drain, [peers.own.record, AccessLog(args).record])
        app: ASGIApp = KeepAlive(observed, self.keep_alive_s) if self.keep_alive_s else observed
        return under_root_path(app, args.root_path)

    @property
    def keep_alive_s(self) -> float:
        """0 only if the user gave 0."""
        is_given = self._spec.options.get("sse_keep_alive_interval") is not None
        return self.args.sse_keep_alive_interval or (0 if is_given else DEFAULT_INTERVAL_S)

    def _leave_to_the_guard(self, api: FastAPI) -> None:
        """Take out of vLLM's app what the Gateway does once, for all its models."""
        self._middleware = take_middleware(api)
        api.state.args = copy(api.state.args)
        api.state.args.sse_keep_alive_interval = 0
        if self.tenancy and self.tenancy.file:  # vLLM's check knows only the plain keys.
            layers = api.user_middleware
            layers[:] = [each for each in layers if each.cls is not AuthenticationMiddleware]

    def _series_of_models(self) -> Iterator[tuple[str, Collector]]:
        for model in self.catalog:
            if model.name:
                yield model.name, StateSeries(model.state)
            if app := model.app:
                yield model.name, app.loop.series.registry
                yield model.name, app.front_end.voting.series.registry


def api_keys(args: argparse.Namespace) -> list[str]:
    return [key for key in args.api_key or [envs.VLLM_API_KEY] if key]
