"""A client for a server's `/admin` routes and metrics."""

from collections.abc import Mapping
from functools import partialmethod
from typing import Any, Self

import httpx
from prometheus_client.parser import text_string_to_metric_families

from deployments.gateway import admin_key
from thinkserve.client.connection import DEFAULT_URL, server_root
from thinkserve.client.openai_api import error_message
from thinkserve.errors import UserError

REFUSED = 2
"""Exit code: the change is invalid, and nothing changed."""
LAGGING = 3
"""Exit code: the change is stored, but not every replica has applied it yet."""
STALE = 4
"""Exit code: the version in If-Match is out of date, and nothing changed."""

_TIMEOUT = httpx.Timeout(320, connect=5)  # Above the longest cluster.ack_timeout_s.


class AdminClient:
    """Talks to one server. Every failure is a `UserError` that names the cause."""

    def __init__(
        self, url: str = DEFAULT_URL, key: str | None = None, model: str | None = None
    ) -> None:
        """`model` names the one whose settings and series are meant, if the server has several."""
        self.url = server_root(url)
        self._key = admin_key.find() if key is None else key
        self._http = httpx.Client(timeout=_TIMEOUT)
        self._query = {} if model is None else {"model": model}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def get(self, resource: str) -> dict[str, Any]:
        return self._admin("GET", resource)

    def set(
        self, resource: str, change: Mapping[str, Any], if_version: int | None = None
    ) -> dict[str, Any]:
        return self._admin("PATCH", resource, if_version, json=dict(change))

    def reset(self, resource: str, if_version: int | None = None) -> dict[str, Any]:
        return self._admin("DELETE", resource, if_version)

    get_scheduler = partialmethod(get, "scheduler")
    set_scheduler = partialmethod(set, "scheduler")
    reset_scheduler = partialmethod(reset, "scheduler")
    get_adaptive = partialmethod(get, "adaptive-compute")
    set_adaptive = partialmethod(set, "adaptive-compute")
    reset_adaptive = partialmethod(reset, "adaptive-compute")

    def reset_prefix_cache(self) -> dict[str, Any]:
        return self._admin("POST", "prefix-cache/reset")

    def metric(self, name: str) -> list[tuple[dict[str, str], float]]:
        """The labels and value of each sample called `name`."""
        families = text_string_to_metric_families(self._send("GET", "/metrics").text)
        return [(s.labels, s.value) for f in families for s in f.samples if s.name == name]

    def _admin(
        self, method: str, path: str, if_version: int | None = None, **request: Any
    ) -> dict[str, Any]:
        if not self._key:
            raise UserError(f"No admin key: set {admin_key.VARIABLE} to the server's.")
        headers = {"Authorization": f"Bearer {self._key}".encode()}
        if if_version is not None:
            headers["If-Match"] = f'"{if_version}"'.encode()
        try:
            return self._send(method, f"/admin/{path}", headers=headers, **request).json()
        except ValueError:
            raise UserError(f"{self.url} is not a thinkserve server.") from None

    def _send(self, method: str, path: str, **request: Any) -> httpx.Response:
        try:
            url = httpx.URL(self.url + path).copy_merge_params(self._query)
            response = self._http.request(method, url, **request)
        except httpx.LocalProtocolError:  # Its text would quote the key.
            raise UserError(f"{admin_key.VARIABLE} holds a character that HTTP forbids.") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"Cannot reach {self.url}: {error}") from None
        if response.is_error:
            exit_code = {422: REFUSED, 412: STALE}.get(response.status_code, 1)
            status = f"{response.url} answered {response.status_code} {response.reason_phrase}."
            raise UserError(error_message(response.content) or status, exit_code)
        return response


def takes_requests(labels: Mapping[str, str]) -> bool:
    """Whether a series is of a rank that clients' requests run on, and not of a prefill rank."""
    return labels.get("role") != "prefill"


def lagging_replicas(state: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The replicas in a live resource's reply that have not yet applied its version."""
    rows = state["replicas"]
    return [row for row in rows if row["version"] is None or row["version"] < state["version"]]
