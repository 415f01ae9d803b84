"""Errors in the shape that vLLM's routes use."""

from collections.abc import Mapping
from http import HTTPStatus

from starlette.responses import JSONResponse
from vllm.entrypoints.serve.exception_handling import error_response as vllm_errors
from vllm.entrypoints.serve.exception_handling.utils import sanitize_message

MAX_MESSAGE_CHARS = 2000


def error_response(
    status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    error = {"message": message, "type": HTTPStatus(status).phrase, "param": param, "code": status}
    return JSONResponse({"error": error}, status, headers)


def shorten_vllms_messages() -> None:
    """They may quote the whole input, and vLLM's search of them for paths takes quadratic time."""
    vllm_errors.sanitize_message = lambda message: sanitize_message(_shortened(message))


def _shortened(message: str) -> str:
    half = MAX_MESSAGE_CHARS // 2
    return message if len(message) <= 2 * half else f"{message[:half]} ... {message[-half:]}"
