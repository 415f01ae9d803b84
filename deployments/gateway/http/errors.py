"""The Gateway's own errors, in the formats that vLLM's routes use."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse
from starlette.types import Scope
from vllm.entrypoints.anthropic.protocol import translate_error_type
from vllm.exceptions import GracefulHTTPError

from deployments.gateway.openai.failures import UNAVAILABLE_TYPE
from deployments.patches.route_path import get_route_path

_ANTHROPIC, _COHERE, _RESPONSES = "/v1/messages", "/cohere/", "/v1/responses"
_VLLMS_TYPES = {404: "NotFoundError", 503: UNAVAILABLE_TYPE}


def error_response(
    status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    return JSONResponse(_openai_error(status, message, param), status, headers)


def api_error(
    scope: Scope,
    status: int,
    message: str,
    param: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> JSONResponse:
    """An error in the format of the API that the request is for."""
    return JSONResponse(_api_body(get_route_path(scope), status, message, param), status, headers)


def unauthorized() -> JSONResponse:
    return JSONResponse({"error": "Unauthorized"}, 401)  # As vLLM words it.


def unavailable(
    scope: Scope, message: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    return api_error(scope, 503, message, headers=headers)


def error_events(scope: Scope, status: int, message: str, param: str | None = None) -> bytes:
    """The events that end the request's stream where a whole reply would have had `status`."""
    path = get_route_path(scope)
    event = _api_body(path, status, message, param)
    if path.startswith(_RESPONSES):
        event |= {"type": "error", "code": event["error"]["type"], "message": message}
        event["sequence_number"] = 0
    elif path.startswith(_COHERE):
        event = {"type": "message-end", "delta": {"error": message, "finish_reason": "ERROR"}}
    if path.startswith((_ANTHROPIC, _RESPONSES)):
        return f"event: error\ndata: {json.dumps(event)}\n\n".encode()
    return f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode()


def unify_vllms_503s(app: FastAPI) -> None:
    """Have the 503s and 429s that vLLM raises outside a route's own handler read as ours do."""
    app.exception_handler(GracefulHTTPError)(_reply_to_refusal)


async def _reply_to_refusal(request: Request, error: GracefulHTTPError) -> JSONResponse:
    return api_error(request.scope, error.http_status, error.message)


def _openai_error(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    name = _VLLMS_TYPES.get(status) or HTTPStatus(status).phrase
    return {"error": {"message": message, "type": name, "param": param, "code": status}}


def _api_body(path: str, status: int, message: str, param: str | None = None) -> dict[str, Any]:
    if path.startswith(_ANTHROPIC):
        error = {"type": translate_error_type(status), "message": message}
        return {"type": "error", "error": error}
    if path.startswith(_COHERE):
        return {"message": message}
    return _openai_error(status, message, param)
