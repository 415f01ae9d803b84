"""`GET`, `PATCH` and `DELETE` on `/admin/NAME`, for each of the Controller's live resources."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from ray.exceptions import RayError

from cluster.messages import AdminReply, ResourceAddress
from cluster.services import ControllerService
from cluster.transport.handle import Handle
from deployments.gateway.http.errors import error_response
from deployments.gateway.spec import ModelSpec

_CONTROLLER_MARGIN_S = 5


def resource_router(
    name: str,
    body_model: type[BaseModel],
    controller: Handle[ControllerService],
    model_in: Callable[[Request], ModelSpec | Response],
) -> APIRouter:
    router = APIRouter(prefix=f"/admin/{name}")

    @router.get("")
    async def read(request: Request) -> Response:
        return await relay(request, lambda at: controller.call(ControllerService.read, at))

    @router.patch("")
    async def patch(request: Request) -> Response:
        body = (await request.body()).removeprefix(b"\xef\xbb\xbf")
        try:
            change = body_model.model_validate_json(body)
        except ValidationError as error:
            return _invalid(error, body_model)
        return await apply(change, request)

    @router.delete("")
    async def reset(request: Request) -> Response:
        return await apply(None, request)

    async def apply(change: BaseModel | None, request: Request) -> Response:
        if_version = _versions_in_if_match(request)
        return await relay(
            request, lambda at: controller.call(ControllerService.change, at, change, if_version)
        )

    async def relay(
        request: Request, call: Callable[[ResourceAddress], Awaitable[AdminReply]]
    ) -> Response:
        if isinstance(role := role_in(request), Response):
            return role
        if isinstance(model := model_in(request), Response):
            return model
        address, timeout_s = ResourceAddress(name, role, model.name), model.ack_timeout_s
        try:
            reply = await asyncio.wait_for(call(address), timeout_s + _CONTROLLER_MARGIN_S)
        except (TimeoutError, RayError):
            return error_response(503, "The Controller is restarting. Read the version and retry.")
        if reply.status >= 400:
            return error_response(reply.status, **reply.body)
        return JSONResponse(reply.body, reply.status, {"ETag": f'"{reply.body["version"]}"'})

    return router


def role_in(request: Request) -> Literal["decode", "prefill"] | Response:
    """The role that the query names, or the refusal of an unknown one."""
    match request.query_params.get("role", "decode"):
        case "decode" | "prefill" as role:
            return role
        case other:
            return error_response(422, f"role={other!r:.80}: use decode or prefill.", "role")


def _invalid(error: ValidationError, body_model: type[BaseModel]) -> Response:
    problem = error.errors()[0]
    if not problem["loc"]:
        return error_response(422, f"The body must be a JSON object. {problem['msg']}.")
    field = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        live = ", ".join(body_model.model_fields)
        return error_response(422, f"{field} is not a live setting. Those are: {live}.", field)
    return error_response(422, f"{field}={problem['input']!r:.80}: {problem['msg']}.", field)


def _versions_in_if_match(request: Request) -> frozenset[int] | None:
    """None if any version will do. Takes `3` as well as the ETag's `"3"`."""
    header = request.headers.get("if-match", "*").strip()
    if header == "*":
        return None
    tags = (tag.strip().removeprefix("W/").strip('"') for tag in header.split(","))
    return frozenset(int(tag) for tag in tags if tag.isdecimal() and len(tag) < 20)
