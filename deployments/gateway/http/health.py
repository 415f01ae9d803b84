"""Answer a health check, of the server or of one model."""

from starlette.datastructures import QueryParams
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from cluster.routing.pool import NO_ENGINE
from deployments.gateway.catalog import Catalog, Model
from deployments.gateway.http.errors import error_response, unavailable
from deployments.gateway.http.model_access import not_found


def health_of(scope: Scope, catalog: Catalog) -> Response:
    """The server is healthy while any model is ready, or could be woken by the traffic it gets."""
    name = QueryParams(scope["query_string"]).get("model")
    if catalog.only or name is None:
        is_up = any(model.state == "ready" or model.spec.may_sleep for model in catalog)
        return Response() if is_up else error_response(503, NO_ENGINE)
    if (model := catalog.find_for_anyone(name)) is None:
        return not_found(scope, name)
    if model.state in ("ready", "asleep"):
        return JSONResponse({"model": model.name, "state": model.state})
    return not_ready(scope, model)


def not_ready(scope: Scope, model: Model) -> Response:
    return unavailable(scope, model.engines.why_not(model.state))
