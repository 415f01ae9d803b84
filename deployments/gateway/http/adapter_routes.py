"""vLLM's own routes to load and unload an adapter, with the Controller behind them."""

import asyncio
from collections.abc import Awaitable
from contextvars import ContextVar
from http import HTTPStatus

from fastapi import FastAPI
from ray.exceptions import RayError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send
from vllm.entrypoints.serve import create_error_response
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest

from cluster.transport.handle import Handle
from deployments.controller.adapters.service import LOAD_TIMEOUT_S, Adapter, AdapterStore, Refusal
from deployments.gateway.catalog import Catalog
from deployments.gateway.http.admin_model import model_in
from deployments.gateway.http.routes import ADAPTER_PATHS

_CONTROLLER_MARGIN_S = 60
_NO_ANSWER = Refusal(
    503, "The Controller did not answer. Read /v1/models, and retry.", "ServiceUnavailableError"
)

_model: ContextVar[str] = ContextVar("model")


def add_adapter_routes(
    operator_app: FastAPI, vllms_app: FastAPI, catalog: Catalog, controller: Handle[AdapterStore]
) -> None:
    """Serve the routes outside vLLM's app, which would ask for an API key, and needs an engine."""
    app = FastAPI(openapi_url=None, exception_handlers=dict(vllms_app.exception_handlers))
    app.routes.extend(r for r in vllms_app.routes if getattr(r, "path", None) in ADAPTER_PATHS)
    app.state.args, app.state.openai_serving_models = vllms_app.state.args, _Relay(controller)
    endpoint = _ForTheNamedModel(app, catalog)
    operator_app.routes.extend(Route(path, endpoint) for path in ADAPTER_PATHS)


class _ForTheNamedModel:
    def __init__(self, app: FastAPI, catalog: Catalog) -> None:
        self._app, self._catalog = app, catalog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if isinstance(model := model_in(Request(scope), self._catalog), Response):
            return await model(scope, receive, send)
        _model.set(model.name)
        return await self._app(scope, receive, send)


class _Relay:
    """Stands in for vLLM's `OpenAIServingModels`."""

    def __init__(self, controller: Handle[AdapterStore]) -> None:
        self._controller = controller

    async def load_lora_adapter(self, request: LoadLoRAAdapterRequest) -> ErrorResponse | str:
        name, is_3d = request.lora_name, request.is_3d_lora_weight
        adapter = Adapter(name=name, path=request.lora_path, is_3d_lora_weight=is_3d)
        call = self._controller.call(
            AdapterStore.load_adapter, _model.get(), adapter, request.load_inplace
        )
        return await _error_of(call) or f"Success: LoRA adapter '{name}' added successfully."

    async def unload_lora_adapter(self, request: UnloadLoRAAdapterRequest) -> ErrorResponse | str:
        name = request.lora_name
        call = self._controller.call(AdapterStore.unload_adapter, _model.get(), name)
        return await _error_of(call) or f"Success: LoRA adapter '{name}' removed successfully."


async def _error_of(call: Awaitable[Refusal | None]) -> ErrorResponse | None:
    try:
        refusal = await asyncio.wait_for(call, LOAD_TIMEOUT_S + _CONTROLLER_MARGIN_S)
    except (TimeoutError, RayError):
        refusal = _NO_ANSWER
    if refusal is None:
        return None
    return create_error_response(refusal.message, refusal.type, HTTPStatus(refusal.status))
