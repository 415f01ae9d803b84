"""The Prometheus series of one Gateway. It keeps them itself, because it outlives the engines."""

from collections.abc import Callable, Iterable
from http import HTTPMethod
from typing import get_args

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_fastapi_instrumentator import metrics as instrumentator
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from cluster.stream import FailureKind
from deployments.engine.metrics import vllm_metrics
from deployments.gateway.http.reporting.observer import Outcome
from deployments.gateway.http.routes import Kind, Route, route_for
from deployments.patches.route_path import get_route_path

_NOT_COUNTED = {
    "/health",
    "/health_generate",
    "/ping",
    "/metrics",
    "/load",
    "/version",
    "/server_info",
}
"""The routes that `vllm serve` leaves out of its `http_*` series."""
_METHODS = frozenset(HTTPMethod)


class GatewaySeries:
    def __init__(self) -> None:
        self.count_open: Callable[[], int] = lambda: 0
        self.of_models: Callable[[], Iterable[tuple[str, Collector]]] = tuple
        self._registry = CollectorRegistry()
        # `vllm serve` gets its `http_*` series from this same call.
        count_http = instrumentator.default(registry=self._registry)
        assert count_http is not None  # It is None only if the registry has them already.
        self._count_http = count_http
        self._aborts = Counter(
            "thinkserve_request_aborts",
            "API requests whose client left before the reply was complete.",
            registry=self._registry,
        )
        self.background_refusals = Counter(
            "thinkserve_background_refusals",
            "Flex requests that got a 503 because the Gateway had no room for background work.",
            registry=self._registry,
        )
        self._errors = Counter(
            "thinkserve_request_errors",
            "API requests that ended in an error status or an error event, by kind.",
            ["kind"],
            registry=self._registry,
        )
        for kind in get_args(FailureKind):
            self._errors.labels(kind)

    def include(self, others: Collector) -> None:
        self._registry.register(others)

    def record(self, outcome: Outcome) -> None:
        route = route_for(get_route_path(outcome.scope))
        if (handler := _handler(route)) in _NOT_COUNTED:
            return
        method = outcome.scope["method"]
        info = instrumentator.Info(
            Request(outcome.scope),
            Response(headers=Headers(raw=list(outcome.headers))),
            method=method if method in _METHODS else "other",
            modified_handler=handler,
            modified_status=f"{outcome.status // 100}xx",
            modified_duration=outcome.seconds,
        )
        self._count_http(info)
        if route is None or route.kind is not Kind.WORK:
            return
        if outcome.aborted:
            self._aborts.inc()
        if outcome.error:
            self._errors.labels(outcome.error).inc()

    async def metrics(self) -> list[Metric]:
        """Our series, and those that vLLM's tool parsers and renderer keep in this process."""
        of_models = (
            labelled(family, model) for model, each in self.of_models() for family in each.collect()
        )
        return [*self._registry.collect(), *of_models, *vllm_metrics()]

    async def open_requests(self) -> int:
        return self.count_open()


def labelled(family: Metric, model: str) -> Metric:
    if model:
        label = {"model_name": model}
        family.samples = [each._replace(labels=each.labels | label) for each in family.samples]
    return family


def _handler(route: Route | None) -> str:
    """The route's template, never the path itself, which a client chooses."""
    return route.path.replace(":path", "") if route else "none"
