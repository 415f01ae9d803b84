"""The operator's routes: health, metrics, the scheduler and the prefix cache."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from ray.exceptions import RayError

from cluster.control.fanout import Reply
from cluster.metrics import exposition
from cluster.routing.pool import NO_ENGINE, EnginePool
from deployments.gateway.http.errors import error_response
from deployments.gateway.openai.usage import UsageReporter
from scheduler_plugin.config import SchedulerReconfigure

_SCRAPE_TIMEOUT_S = 5
_CONTROLLER_MARGIN_S = 5


def build_operator_app(
    pool: EnginePool, usage: UsageReporter, controller: Any, ack_timeout_s: float
) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.get("/health")
    async def health() -> Response:
        return Response() if pool.can_generate else error_response(503, NO_ENGINE)

    @app.get("/metrics")
    async def metrics() -> Response:
        usage.flush()
        replies = await pool.call_all("metrics", timeout_s=_SCRAPE_TIMEOUT_S)
        page = await asyncio.to_thread(exposition, replies)
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    @app.get("/admin/scheduler")
    async def read_scheduler() -> Response:
        return await relay(controller.read.remote())

    @app.patch("/admin/scheduler")
    async def change_scheduler(request: Request) -> Response:
        body = (await request.body()).removeprefix(b"\xef\xbb\xbf")
        try:
            change = SchedulerReconfigure.model_validate_json(body)
        except ValidationError as error:
            return _invalid(error)
        return await relay(controller.change.remote(change, _versions_in_if_match(request)))

    @app.delete("/admin/scheduler")
    async def reset_scheduler(request: Request) -> Response:
        return await relay(controller.change.remote(None, _versions_in_if_match(request)))

    @app.post("/admin/prefix-cache/reset")
    async def reset_prefix_cache() -> Response:
        replies = await pool.call_all("reset_prefix_cache", timeout_s=ack_timeout_s)
        rows = [
            {"id": member.id, "group": member.group, "rank": member.rank, "reset": reply is True}
            for member, reply in replies.items()
        ]
        if not rows:
            return error_response(503, NO_ENGINE)
        # vLLM refuses while running requests hold blocks.
        return JSONResponse({"replicas": rows}, 200 if all(row["reset"] for row in rows) else 409)

    async def relay(call: Any) -> Response:
        try:
            reply: Reply = await asyncio.wait_for(call, ack_timeout_s + _CONTROLLER_MARGIN_S)
        except (TimeoutError, RayError):
            call.cancel()
            return error_response(503, "The Controller is restarting. Read the version and retry.")
        if reply.status >= 400:
            return error_response(reply.status, **reply.body)
        return JSONResponse(reply.body, reply.status, {"ETag": f'"{reply.body["version"]}"'})

    return app


def _invalid(error: ValidationError) -> Response:
    problem = error.errors()[0]
    if not problem["loc"]:
        return error_response(422, f"The body must be a JSON object. {problem['msg']}.")
    field = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        live = ", ".join(SchedulerReconfigure.model_fields)
        return error_response(422, f"{field} is not a live setting. Those are: {live}.", field)
    return error_response(422, f"{field}={problem['input']!r:.80}: {problem['msg']}.", field)


def _versions_in_if_match(request: Request) -> frozenset[int] | None:
    """None if any version will do. Takes `3` as well as the ETag's `"3"`."""
    header = request.headers.get("if-match", "*").strip()
    if header == "*":
        return None
    tags = (tag.strip().removeprefix("W/").strip('"') for tag in header.split(","))
    return frozenset(int(tag) for tag in tags if tag.isdecimal() and len(tag) < 20)
