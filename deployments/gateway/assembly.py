"""Put a Gateway's parts together. Nothing here needs Ray to be running."""

import argparse
from dataclasses import dataclass
from typing import Any

from starlette.types import ASGIApp
from vllm import envs

from cluster.routing.pool import EnginePool
from cluster.stream import TokenSource
from deployments.gateway.http.guard import Guard
from deployments.gateway.http.operator_app import build_operator_app
from deployments.gateway.openai.app import build_openai_app
from deployments.gateway.openai.front_end import FrontEnd
from deployments.gateway.openai.usage import UsageReporter
from deployments.settings import Settings


@dataclass(frozen=True)
class Assembly:
    app: ASGIApp
    front_end: FrontEnd


async def assemble(
    args: argparse.Namespace,
    settings: Settings,
    source: TokenSource,
    pool: EnginePool,
    controller: Any,
    admin_key: str,
) -> Assembly:
    """`args` are vLLM's options, and `controller` is a Serve handle. Waits for the first engine."""
    usage = UsageReporter(pool)
    openai_app = await build_openai_app(args, settings, source, pool, usage)
    guard = Guard(
        openai_app,
        build_operator_app(pool, usage, controller, settings.cluster.ack_timeout_s),
        api_keys=[key for key in args.api_key or [envs.VLLM_API_KEY] if key],
        admin_key=admin_key,
        max_body_bytes=settings.gateway.max_body_bytes,
        limits=settings.gateway,
    )
    return Assembly(guard, openai_app.state.engine_client)
