"""Errors in the shape that vLLM's routes use."""

from collections.abc import Mapping
from http import HTTPStatus

from starlette.responses import JSONResponse


def error_response(
    status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    error = {"message": message, "type": HTTPStatus(status).phrase, "param": param, "code": status}
    return JSONResponse({"error": error}, status, headers)
