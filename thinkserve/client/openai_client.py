"""The OpenAI client of the commands and the benchmarks."""

import argparse
import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlencode

import httpx

from thinkserve.client import openai_api
from thinkserve.client.connection import (
    add_api_key_argument,
    add_url_argument,
    authorization,
    server_root,
)
from thinkserve.client.openai_api import Listener, Model, Reply
from thinkserve.errors import UserError

# On a CPU, or in a long queue, the next token can be minutes away.
_TIMEOUT = httpx.Timeout(None, connect=30)
_BOUNDED_TIMEOUT = httpx.Timeout(1800, connect=5)
# A connection is never reused: one that the server had just closed would fail a request.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=0)


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    add_url_argument(parser)
    add_api_key_argument(parser)
    parser.add_argument("--model", help="The model to ask. Default: the first that is served.")


def connect(args: argparse.Namespace) -> AbstractAsyncContextManager["Client"]:
    """A client for the server that the flags of `add_server_arguments` describe."""
    return _open(args.url, args.api_key, args.model, _TIMEOUT)


@asynccontextmanager
async def connect_to_thinkserve(args: argparse.Namespace) -> AsyncIterator["Client"]:
    """As `connect`, for commands that also use the admin routes."""
    async with _open(args.url, args.api_key, args.model, _BOUNDED_TIMEOUT) as client:
        if client.model.context is None and client.model.state:
            raise UserError(f"{client.model.name} has not run yet. It is {client.model.state}.")
        if client.model.context is None:
            raise UserError(f"{server_root(args.url)} is not a thinkserve server.")
        yield client


async def find_model(connection: AbstractAsyncContextManager["Client"]) -> Model:
    async with connection as client:
        return client.model


@asynccontextmanager
async def _open(
    url: str, api_key: str | None, model: str | None, timeouts: httpx.Timeout
) -> AsyncIterator["Client"]:
    """A client for `model`, or for the first model that the server lists."""
    root, headers = server_root(url), authorization(api_key)
    async with httpx.AsyncClient(headers=headers, timeout=timeouts, limits=_LIMITS) as http:
        async with _request(http, root + openai_api.MODELS) as response:
            listing = await response.aread()
        yield Client(http, root, openai_api.choose_model(root, listing, model))


class Client:
    """Talks to one model of one server. Every failure is a `UserError` that names the cause."""

    def __init__(self, http: httpx.AsyncClient, root: str, model: Model) -> None:
        self._http = http
        self._root = root
        self._pieces: dict[int, str] = {}
        self.model = model

    async def chat(self, body: Mapping[str, Any], listener: Listener | None = None) -> Reply:
        """Stream one chat completion. Cancelling this ends the request on the server too."""
        reply = Reply()
        await self._stream({**body, **openai_api.STREAMED}, reply, listener)
        return reply

    async def chat_into(self, reply: Reply, body: Mapping[str, Any]) -> None:
        """As `chat`, but fill in `reply` as it streams, with its token counts kept up to date."""
        await self._stream({**body, **openai_api.COUNTED_IN_EVERY_CHUNK}, reply, None)

    async def metrics(self) -> str:
        """The server's metrics, without those of other models, in Prometheus's text format."""
        query = urlencode({"model": self.model.name})
        async with _request(self._http, f"{self._root}{openai_api.METRICS}?{query}") as response:
            return (await response.aread()).decode(errors="replace")

    async def count_thinking(self, reply: Reply) -> None:
        """Fill in `reply.thinking_tokens` where the server did not.

        Plain vLLM counts none if the prompt opened the thinking, as DeepSeek-R1's does.
        """
        if reply.thinking and not reply.thinking_tokens:
            with suppress(UserError):  # Another server may have no /tokenize.
                reply.thinking_tokens = min(reply.tokens, len(await self.encode(reply.thinking)))

    async def complete(self, prompt: Sequence[int], **fields: Any) -> dict[str, Any]:
        """The choice that continues the token ids in `prompt`."""
        completion = await self._post(openai_api.COMPLETIONS, prompt=list(prompt), **fields)
        return completion["choices"][0]

    async def greedy(self, prompts: list[str], tokens: int, **fields: Any) -> list[dict[str, Any]]:
        """One choice for each prompt, of exactly `tokens` tokens, with adaptive compute off."""
        body = {"prompt": prompts, **openai_api.greedy_fields(tokens), "adaptive_compute": False}
        completion = await self._post(openai_api.COMPLETIONS, **body | fields)
        return sorted(completion["choices"], key=lambda choice: choice["index"])

    async def encode(self, text: str) -> list[int]:
        encoded = await self._post(openai_api.TOKENIZE, prompt=text, add_special_tokens=False)
        return encoded["tokens"]

    async def decode(self, token_ids: Sequence[int]) -> str:
        return (await self._post(openai_api.DETOKENIZE, tokens=list(token_ids)))["prompt"]

    async def pieces(self, token_ids: Sequence[int]) -> list[str]:
        """The text of each token on its own."""
        for token_id in token_ids:
            if token_id not in self._pieces:
                self._pieces[token_id] = await self.decode([token_id])
        return [self._pieces[token_id] for token_id in token_ids]

    async def _stream(
        self, body: Mapping[str, Any], reply: Reply, listener: Listener | None
    ) -> None:
        request = {"model": self.model.name, **body}
        async with _request(self._http, self._root + openai_api.CHAT, request) as response:
            async for chunk in openai_api.chunks(response.aiter_bytes()):
                openai_api.add_chunk(reply, chunk, listener)
        if not reply.finish_reason:
            raise UserError(f"{self._root} ended the stream before the reply was finished")
        if reply.finish_reason in ("abort", "error"):
            raise UserError(f"the server ended the reply with {reply.finish_reason!r}")

    async def _post(self, path: str, **fields: Any) -> dict[str, Any]:
        body = {"model": self.model.name, **fields}
        async with _request(self._http, self._root + path, body) as response:
            return json.loads(await response.aread())


@asynccontextmanager
async def _request(
    http: httpx.AsyncClient, url: str, body: Mapping[str, Any] | None = None
) -> AsyncIterator[httpx.Response]:
    try:
        async with http.stream("GET" if body is None else "POST", url, json=body) as response:
            if not response.is_success:
                raise openai_api.refused(url, response.status_code, await response.aread())
            yield response
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise openai_api.unreachable(url, error) from None
