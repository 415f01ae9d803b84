"""The client that `chat` and the benchmarks share: streamed chat, and calls on token ids."""

import argparse
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx

from thinkserve.client.admin import add_url_argument, server_root
from thinkserve.client.api_key import add_api_key_argument, authorization
from thinkserve.errors import UserError

Listener = Callable[[str, str], None]
"""Is given each new piece of thinking and of the answer. Either may be empty."""

# On a CPU, or in a long queue, the next token can be minutes away.
_TIMEOUT = httpx.Timeout(None, connect=30)
# A connection is never reused: one that the server had just closed would fail a request.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=0)


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    """What requests call it."""
    source: str
    """What the server loaded, which chooses the presets."""
    context: int | None


@dataclass(slots=True)
class Reply:
    thinking: str = ""
    content: str = ""
    finish_reason: str = ""
    tokens: int = 0
    """How many were delivered, the thinking included."""
    thinking_tokens: int = 0
    report: dict[str, Any] | None = None
    """The `adaptive_compute` field. None if the loop did not run."""
    prompt_token_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    """Both are filled only if the request sets `return_token_ids`."""

    @property
    def probe_tokens(self) -> int:
        return self.report["probe_tokens"] if self.report else 0

    @property
    def discarded_tokens(self) -> int:
        return self.report["discarded_tokens"] if self.report else 0

    @property
    def tokens_spent(self) -> int:
        return self.tokens + self.probe_tokens + self.discarded_tokens

    @property
    def exit(self) -> str:
        """`early`, `natural` or `length`, whether or not the loop ran."""
        if self.report:
            return self.report["exit"]
        return "length" if self.finish_reason == "length" else "natural"


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    add_url_argument(parser)
    add_api_key_argument(parser)
    parser.add_argument("--model", help="default: the first that the server lists")


@asynccontextmanager
async def connect(args: argparse.Namespace) -> AsyncIterator["Client"]:
    """A client for the server that `add_server_arguments` describes."""
    root, headers = server_root(args.url), authorization(args.api_key)
    async with httpx.AsyncClient(headers=headers, timeout=_TIMEOUT, limits=_LIMITS) as http:
        yield Client(http, root, await _find_model(http, root, args.model))


class Client:
    """Every failure is a `UserError` that names the cause."""

    def __init__(self, http: httpx.AsyncClient, root: str, model: Model) -> None:
        self._http = http
        self._root = root
        self._pieces: dict[int, str] = {}
        self.model = model

    async def chat(self, body: Mapping[str, Any], listener: Listener | None = None) -> Reply:
        """Stream one chat completion. Cancelling this ends the request on the server too."""
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        request = {"model": self.model.name, **body, **streamed}
        reply = Reply()
        async with _request(self._http, f"{self._root}/v1/chat/completions", request) as response:
            async for line in _lines(response):
                if line.startswith(b"data: {"):
                    _take_in(reply, json.loads(line.removeprefix(b"data: ")), listener)
        if not reply.finish_reason:
            raise UserError(f"{self._root} ended the stream before the reply was finished")
        if reply.finish_reason in ("abort", "error"):
            raise UserError(f"the server ended the reply with {reply.finish_reason!r}")
        return reply

    async def complete(self, prompt: Sequence[int], **fields: Any) -> dict[str, Any]:
        """The choice that continues the token ids in `prompt`."""
        return (await self._post("/v1/completions", prompt=list(prompt), **fields))["choices"][0]

    async def encode(self, text: str) -> list[int]:
        return (await self._post("/tokenize", prompt=text, add_special_tokens=False))["tokens"]

    async def decode(self, token_ids: Sequence[int]) -> str:
        return (await self._post("/detokenize", tokens=list(token_ids)))["prompt"]

    async def pieces(self, token_ids: Sequence[int]) -> list[str]:
        """The text of each token on its own."""
        for token_id in token_ids:
            if token_id not in self._pieces:
                self._pieces[token_id] = await self.decode([token_id])
        return [self._pieces[token_id] for token_id in token_ids]

    async def _post(self, path: str, **fields: Any) -> dict[str, Any]:
        body = {"model": self.model.name, **fields}
        async with _request(self._http, self._root + path, body) as response:
            return json.loads(await response.aread())


async def _find_model(http: httpx.AsyncClient, root: str, name: str | None) -> Model:
    async with _request(http, f"{root}/v1/models") as response:
        try:
            cards = {card["id"]: card for card in json.loads(await response.aread())["data"]}
            name = name or next(iter(cards))
        except (ValueError, KeyError, TypeError, StopIteration):
            raise UserError(f"{root} lists no models: is it an OpenAI server?") from None
    if name not in cards:
        raise UserError(f"--model: {root} serves {', '.join(cards)}, not {name}")
    card = cards.get(cards[name].get("parent"), cards[name])  # An adapter's base model.
    return Model(name, card.get("root") or name, card.get("max_model_len"))


@asynccontextmanager
async def _request(
    http: httpx.AsyncClient, url: str, body: Mapping[str, Any] | None = None
) -> AsyncIterator[httpx.Response]:
    try:
        async with http.stream("GET" if body is None else "POST", url, json=body) as response:
            if not response.is_success:
                await response.aread()
                raise UserError(_complaint(response))
            yield response
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UserError(f"cannot reach {url}: {str(error) or type(error).__name__}") from None


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """Not `aiter_lines`, which also breaks at characters that JSON allows inside a string."""
    unfinished = b""
    async for data in response.aiter_bytes():
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            yield line


def _take_in(reply: Reply, chunk: Mapping[str, Any], listener: Listener | None) -> None:
    if error := chunk.get("error"):
        raise UserError(f"the server failed during a reply: {error['message']}")
    reply.prompt_token_ids += chunk.get("prompt_token_ids") or []
    if usage := chunk.get("usage"):
        details = usage.get("completion_tokens_details") or {}
        reply.tokens = usage["completion_tokens"]
        reply.thinking_tokens = details.get("reasoning_tokens") or 0
    for choice in chunk["choices"]:
        thinking, content = (choice["delta"].get(part) or "" for part in ("reasoning", "content"))
        reply.thinking += thinking
        reply.content += content
        reply.token_ids += choice.get("token_ids") or []
        reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
        reply.report = choice.get("adaptive_compute") or reply.report
        if listener:
            listener(thinking, content)


def _complaint(response: httpx.Response) -> str:
    if response.status_code == 401:
        return "the server wants an API key that it knows: give --api-key or set OPENAI_API_KEY"
    try:
        return f"the server answered {response.status_code}: {response.json()['error']['message']}"
    except (ValueError, KeyError, TypeError):
        return f"{response.url} answered {response.status_code} {response.reason_phrase}"
