"""Errors in the shape that vLLM's routes use."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from starlette.responses import JSONResponse
from vllm.entrypoints.anthropic.protocol import translate_error_type
from vllm.entrypoints.serve.exception_handling import error_response as vllm_errors
from vllm.entrypoints.serve.exception_handling.utils import sanitize_message

MAX_MESSAGE_CHARS = 2000


def error_response(
    status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    error = {"message": message, "type": HTTPStatus(status).phrase, "param": param, "code": status}
    return JSONResponse({"error": error}, status, headers)


def stream_error(path: str, status: int, message: str) -> bytes:
    """The events that end a stream of the route at `path` with an error."""
    body = json.loads(bytes(error_response(status, message).body))
    if path == "/v1/messages":
        event = {"error": {"type": translate_error_type(status), "message": message}}
    elif path.startswith("/v1/responses"):
        event = body | {"code": body["error"]["type"], "message": message, "sequence_number": 0}
    else:
        return f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n".encode()
    return f"event: error\ndata: {json.dumps({'type': 'error'} | event)}\n\n".encode()


def shorten_vllms_messages() -> None:
    """They may quote the whole input, and vLLM's search of them for paths takes quadratic time."""
    vllm_errors.sanitize_message = lambda message: sanitize_message(_shortened(message))


def _shortened(message: str) -> str:
    half = MAX_MESSAGE_CHARS // 2
    return message if len(message) <= 2 * half else f"{message[:half]} ... {message[-half:]}"
