"""Put a Gateway's parts together. Nothing here needs Ray to be running."""

import argparse
from copy import copy
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from cluster.stream import TokenSource
from cluster.transport.handle import Handle
from deployments.gateway.all_ranks import AllRanks
from deployments.gateway.early_exit.live_loop import LiveLoop
from deployments.gateway.http.drain import Drain
from deployments.gateway.http.guard import Guard
from deployments.gateway.http.keep_alive import DEFAULT_INTERVAL_S, KeepAlive
from deployments.gateway.http.mounting import behind_vllms_middleware, under_root_path
from deployments.gateway.http.operator_app import build_operator_app
from deployments.gateway.http.reporting.access_log import AccessLog
from deployments.gateway.http.reporting.observer import Observer
from deployments.gateway.http.reporting.peers import Peers
from deployments.gateway.http.reporting.tenants import TenantSeries
from deployments.gateway.http.tenant_gate import TenantGate
from deployments.gateway.openai import tenant_hooks
from deployments.gateway.openai.app import build_openai_app
from deployments.gateway.openai.front_end import FrontEnd
from deployments.gateway.openai.unfinished_thinking import ThinkingMarkers
from deployments.gateway.openai.usage import UsageReporter
from deployments.gateway.spec import GatewaySpec
from deployments.gateway.tenants.tenancy import NoTenants, Tenancy, has_tenants


@dataclass(frozen=True)
class Assembly:
    app: ASGIApp
    front_end: FrontEnd
    drain: Drain
    can_chat: bool
    loop: LiveLoop
    tenancy: Tenancy | None


async def assemble(
    args: argparse.Namespace,
    spec: GatewaySpec,
    source: TokenSource,
    ranks: AllRanks,
    controller: Any,
    admin_key: str,
    peers: Peers,
) -> Assembly:
    """`args` are vLLM's options, and `controller` is a Serve handle. Waits for the first engine."""
    usage = UsageReporter(ranks.decode)
    openai_app = await build_openai_app(args, spec, source, ranks, usage)
    loop = openai_app.state.live_loop
    peers.endpoint.also_serve(loop)
    peers.own.include(loop.series.registry)
    front_end, keys = openai_app.state.engine_client, api_keys(args)
    peers.own.include(front_end.voting.series.registry)
    tenancy = gate = None
    if has_tenants(spec.settings, len(keys)):
        tenancy = Tenancy(spec.settings, len(keys), peers.others, Handle(controller))
        gate = await _start_tenancy(tenancy, openai_app, peers)
        directory = tenancy.directory
        loop.listed_tenants = lambda: map(directory.tenant, directory.names)
    peers.endpoint.also_serve(tenancy or NoTenants())
    operator_app = build_operator_app(ranks, usage, controller, spec.ack_timeout_s, peers, tenancy)
    operator_app.state = openai_app.state
    guard = Guard(
        openai_app,
        operator_app,
        api_keys=keys,
        admin_key=admin_key,
        limits=spec.settings,
        tenants=gate,
    )
    drain = Drain(behind_vllms_middleware(guard, openai_app))
    peers.own.count_open = lambda: drain.open_requests
    front_end.count_background_refusal = peers.own.background_refusals.inc
    observed = Observer(drain, [peers.own.record, AccessLog(args).record])
    interval_s = _take_over_keep_alive(openai_app, spec)
    app: ASGIApp = KeepAlive(observed, interval_s) if interval_s else observed
    # A tokenizer with no such attribute, as Mistral's, formats chats in code.
    can_chat = args.chat_template or getattr(front_end.renderer.tokenizer, "chat_template", True)
    app = under_root_path(app, args.root_path)
    return Assembly(app, front_end, drain, bool(can_chat), loop, tenancy)


def api_keys(args: argparse.Namespace) -> list[str]:
    return [key for key in args.api_key or [envs.VLLM_API_KEY] if key]


async def _start_tenancy(tenancy: Tenancy, openai_app: FastAPI, peers: Peers) -> TenantGate:
    await tenancy.start()
    peers.endpoint.also_serve(tenancy.limits)
    peers.own.include(TenantSeries(tenancy))
    tenant_hooks.install(openai_app.state)
    if tenancy.file:  # vLLM would check the key again, and knows only the plain ones.
        layers = openai_app.user_middleware
        layers[:] = [each for each in layers if each.cls is not AuthenticationMiddleware]
    return TenantGate(tenancy, ThinkingMarkers.of(openai_app.state.engine_client.vllm_config))


def _take_over_keep_alive(openai_app: FastAPI, spec: GatewaySpec) -> float:
    """Turn vLLM's own comments off, and return its interval. It is 0 only if the user gave 0."""
    args = openai_app.state.args = copy(openai_app.state.args)
    interval_s, args.sse_keep_alive_interval = args.sse_keep_alive_interval, 0
    is_given = spec.options.get("sse_keep_alive_interval") is not None
    return interval_s or (0 if is_given else DEFAULT_INTERVAL_S)
