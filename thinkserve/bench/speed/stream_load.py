"""Keep a number of streamed completions open, at the lowest possible cost in CPU time.

This process shares its cores with the server that it times. So it does not use `Client`, which
parses every chunk: it reads raw bytes with aiohttp, and parses only the last chunk of each stream.
"""

import asyncio
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import aiohttp

from thinkserve.client import openai_api
from thinkserve.client.connection import authorization
from thinkserve.errors import UserError

PROMPT_TOKENS = 16

_PROMPT_IDS = range(100, 256)  # Even a vocabulary of bytes has these.
_SILENCE_LIMIT_S = 600


def prompts(count: int, seed: int) -> list[list[int]]:
    """Random token ids, so that no prefix cache helps."""
    rng = random.Random(seed)
    return [rng.choices(_PROMPT_IDS, k=PROMPT_TOKENS) for _ in range(count)]


@dataclass(frozen=True)
class Figures:
    tokens_per_s: float
    first_token_ms: float
    """The median over the requests."""
    tokens_per_chunk: float


@dataclass
class StreamLoad:
    url: str
    model: str
    api_key: str | None = None
    _runs: int = field(default=0, init=False)

    def run(
        self, streams: int, requests: int, tokens: int, fields: Mapping[str, Any] | None = None
    ) -> Figures:
        """Raises `UserError` unless every request gets exactly `tokens` tokens."""
        self._runs += 1
        common = {"model": self.model, **openai_api.greedy_fields(tokens), **openai_api.STREAMED}
        common |= fields or {}
        bodies = [common | {"prompt": prompt} for prompt in prompts(requests, self._runs)]
        try:
            seconds, replies = asyncio.run(self._send_all(bodies, streams))
        except (aiohttp.ClientError, TimeoutError) as error:
            raise openai_api.unreachable(self.url, error) from None
        first_token_s, chunks = zip(*replies, strict=True)
        total = requests * tokens
        return Figures(total / seconds, 1000 * median(first_token_s), total / sum(chunks))

    async def _send_all(
        self, bodies: Sequence[dict[str, Any]], streams: int
    ) -> tuple[float, list[tuple[float, int]]]:
        async def one_after_another(queue: Iterator[dict[str, Any]]) -> list[tuple[float, int]]:
            return [await _stream(http, body) for body in queue]

        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(sock_read=_SILENCE_LIMIT_S)
        async with aiohttp.ClientSession(
            self.url, connector=connector, timeout=timeout, headers=authorization(self.api_key)
        ) as http:
            queue, began = iter(bodies), time.perf_counter()
            lanes = await asyncio.gather(*(one_after_another(queue) for _ in range(streams)))
            return time.perf_counter() - began, [reply for lane in lanes for reply in lane]


async def _stream(http: aiohttp.ClientSession, body: dict[str, Any]) -> tuple[float, int]:
    """Seconds to the first chunk, and how many chunks held text."""
    began = time.perf_counter()
    async with http.post(openai_api.COMPLETIONS, json=body) as response:
        text = await response.content.readany()
        first_token_s = time.perf_counter() - began
        text += await response.content.read()
    if (delivered := openai_api.tokens_delivered(text)) != body["max_tokens"]:
        raise UserError(
            f"A stream gave {delivered} of {body['max_tokens']} tokens, with status "
            f"{response.status}. It ended: {text[-300:].decode(errors='replace')!r}"
        )
    return first_token_s, openai_api.text_chunks(text)
