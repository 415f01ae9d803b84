"""The model that an operator's request is for."""

from starlette.requests import Request
from starlette.responses import Response

from deployments.gateway.catalog import Catalog, Model
from deployments.gateway.http.errors import error_response
from deployments.gateway.http.model_router import name_one_of
from deployments.gateway.http.routes import Key, route_for
from deployments.patches.route_path import get_route_path


def model_in(request: Request, catalog: Catalog) -> Model | Response:
    """The model that the query names. It need name none if there is only one."""
    models = list(catalog)
    if (name := request.query_params.get("model")) is None:
        return models[0] if len(models) == 1 else error_response(422, name_one_of(catalog), "model")
    route = route_for(get_route_path(request.scope))
    has_key = route is not None and route.key is Key.ADMIN
    if found := catalog.find(name) if has_key else catalog.find_for_anyone(name):
        return found
    names = ", ".join(each.served_names[0] for each in models)
    return error_response(404, f"model={name!r:.80}: this server has {names}.", "model")
