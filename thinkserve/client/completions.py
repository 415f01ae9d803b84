"""A small blocking client for `/v1/completions`, which threads may share."""

from typing import Any, Self

import httpx

from thinkserve.client.admin import server_root
from thinkserve.client.api_key import authorization
from thinkserve.errors import UserError

_TIMEOUT = httpx.Timeout(1800, connect=5)
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=0)


class Completions:
    """Talks to the server's first model. Every failure is a `UserError` that names the cause."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = server_root(url)
        self.api_key = api_key.strip() if api_key else None
        self._http = httpx.Client(headers=authorization(api_key), timeout=_TIMEOUT, limits=_LIMITS)
        try:
            card = self._send("GET", "models").json()["data"][0]
            self.model: str = card["id"]
            self.model_source: str = card["root"]
            self.max_model_len: int = card["max_model_len"]
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{self.url} is not a thinkserve server.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def greedy(self, prompts: list[str], tokens: int, **fields: Any) -> list[dict[str, Any]]:
        """One choice for each prompt, of exactly `tokens` tokens."""
        body = {"model": self.model, "prompt": prompts, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "adaptive_compute": False, **fields}
        choices = self._send("POST", "completions", json=body).json()["choices"]
        return sorted(choices, key=lambda choice: choice["index"])

    def _send(self, method: str, path: str, **request: Any) -> httpx.Response:
        try:
            response = self._http.request(method, f"{self.url}/v1/{path}", **request)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"Cannot reach {self.url}: {error}") from None
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise UserError(f"{self.url} wants its API key: give --api-key.")
        if response.is_error:
            raise UserError(f"/v1/{path} answered {response.status_code}: {response.text:.300}")
        return response
