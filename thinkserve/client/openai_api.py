"""The OpenAI API as a client sees it: routes, model lists, event streams and errors.

Nothing here opens a socket, so `Client` and the load generator of the speed benchmarks share it.
"""

import json
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from thinkserve.errors import UserError

MODELS = "/v1/models"
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
TOKENIZE = "/tokenize"
DETOKENIZE = "/detokenize"
METRICS = "/metrics"

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
"""Request fields that ask for an event stream whose last chunk counts the tokens."""
COUNTED_IN_EVERY_CHUNK = {
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}

Listener = Callable[[str, str], None]
"""Is called with each new piece of the thinking and of the answer. Either may be empty."""

_DATA = b"data: "
_END_OF_STREAM = b"data: [DONE]\n\n"


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    """The name that requests use."""
    source: str
    """The Hugging Face name or path that the server loaded. The presets are chosen by it."""
    context: int | None
    """The context length in tokens, if the server reports it."""
    state: str | None = None
    """Only a server with a `models` section reports this."""


@dataclass(slots=True)
class Reply:
    """A chat completion, put together from its streamed chunks."""

    thinking: str = ""
    content: str = ""
    finish_reason: str = ""
    tokens: int = 0
    """How many tokens were delivered, the thinking included. After a vote, those of all samples."""
    thinking_tokens: int = 0
    report: dict[str, Any] | None = None
    """The `adaptive_compute` field. None if early exit did not run."""
    prompt_token_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    """Both lists of ids are filled only if the request sets `return_token_ids`."""
    calls: list[dict[str, str]] = field(default_factory=list)
    """The `name` and the `arguments` of each tool call."""
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    """How many of `prompt_tokens` the server found cached, if it says."""

    @property
    def probe_tokens(self) -> int:
        return self.report["probe_tokens"] if self.report else 0

    @property
    def discarded_tokens(self) -> int:
        return self.report["discarded_tokens"] if self.report else 0

    @property
    def vote(self) -> dict[str, Any] | None:
        """The tally, if several samples voted on this reply."""
        return self.report.get("vote") if self.report else None

    @property
    def tokens_spent(self) -> int:
        return self.tokens + self.probe_tokens + self.discarded_tokens

    @property
    def exit(self) -> str:
        """`early`, `natural` or `length`, whether or not early exit ran."""
        if self.report:
            return self.report["exit"]
        return "length" if self.finish_reason == "length" else "natural"

    @property
    def was_rescued(self) -> bool:
        """Whether it hit the token limit, and the server closed its thinking to get an answer."""
        return self.finish_reason == "length" and (self.report or {}).get("reason") == "max_tokens"


def greedy_fields(tokens: int) -> dict[str, Any]:
    """Request fields that ask for exactly `tokens` tokens, with no sampling."""
    return {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def choose_model(root: str, listing: bytes, name: str | None) -> Model:
    """The model called `name`, or else the first, in the reply of `root` to `MODELS`."""
    try:
        cards = {card["id"]: card for card in json.loads(listing)["data"]}
        name = name or next(iter(cards))
    except (ValueError, KeyError, TypeError, StopIteration):
        raise UserError(f"{root} lists no models: is it an OpenAI server?") from None
    if name not in cards:
        raise UserError(f"--model: {root} serves {', '.join(cards)}, not {name}")
    # A LoRA adapter has the source and the context length of its base model.
    card = cards.get(cards[name].get("parent"), cards[name])
    return Model(name, card.get("root") or name, card.get("max_model_len"), card.get("state"))


async def chunks(stream: AsyncIterator[bytes]) -> AsyncIterator[dict[str, Any]]:
    """Each chunk of an event stream, as it arrives."""
    # httpx's `aiter_lines` would also break at characters that JSON allows inside a string.
    unfinished = b""
    async for data in stream:
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(_DATA + b"{"):
                yield json.loads(line.removeprefix(_DATA))


def add_chunk(reply: Reply, chunk: Mapping[str, Any], listener: Listener | None) -> None:
    """Add one chunk of a streamed chat completion to `reply`."""
    if error := chunk.get("error"):
        raise UserError(f"the server failed during a reply: {error['message']}")
    reply.prompt_token_ids += chunk.get("prompt_token_ids") or []
    if usage := chunk.get("usage"):
        details = usage.get("completion_tokens_details") or {}
        reply.tokens = usage["completion_tokens"]
        reply.prompt_tokens = usage.get("prompt_tokens", 0)
        reply.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        reply.thinking_tokens = details.get("reasoning_tokens") or 0
    for choice in chunk["choices"]:
        thinking, content = (choice["delta"].get(part) or "" for part in ("reasoning", "content"))
        reply.thinking += thinking
        reply.content += content
        for piece in choice["delta"].get("tool_calls") or ():
            if piece["index"] >= len(reply.calls):
                reply.calls.append({"name": "", "arguments": ""})
            for part, text in (piece.get("function") or {}).items():
                reply.calls[piece["index"]][part] += text or ""
        reply.token_ids += choice.get("token_ids") or []
        reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
        reply.report = choice.get("adaptive_compute") or reply.report
        if listener:
            listener(thinking, content)


def tokens_delivered(stream: bytes) -> int:
    """The token count in the last chunk of a finished stream, or 0. No other chunk is parsed."""
    last_line = stream.removesuffix(_END_OF_STREAM).rstrip().rpartition(b"\n")[2]
    try:
        return json.loads(last_line.removeprefix(_DATA))["usage"]["completion_tokens"]
    except (ValueError, KeyError, TypeError):
        return 0


def text_chunks(stream: bytes) -> int:
    """How many chunks of a finished `COMPLETIONS` stream hold text, without parsing them."""
    return stream.count(b'"text":')


def error_message(body: bytes) -> str | None:
    """The message in an error response, if the response has OpenAI's format."""
    try:
        return json.loads(body)["error"]["message"]
    except (ValueError, KeyError, TypeError):
        return None


def refused(url: str, status: int, body: bytes) -> UserError:
    """The error to raise when `url` answers with a status other than success."""
    if status == 401:
        return UserError("the API key is missing or wrong: give --api-key or set OPENAI_API_KEY")
    if message := error_message(body):
        return UserError(f"the server answered {status}: {message}")
    return UserError(f"{url} answered {status}: {body.decode(errors='replace')[:300]!r}")


def unreachable(url: str, error: Exception) -> UserError:
    """The error to raise when the connection to `url` fails, breaks or times out."""
    return UserError(f"cannot reach {url}: {str(error) or type(error).__name__}")
