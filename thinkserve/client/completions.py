"""A blocking wrapper around the OpenAI client, for commands that use threads."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Any, Self, TypeVar

import httpx

from thinkserve.client.connection import server_root
from thinkserve.client.openai_client import open_client
from thinkserve.errors import UserError

_Value = TypeVar("_Value")

_TIMEOUT = httpx.Timeout(1800, connect=5)


class Completions:
    """Talks to the server's first model. Threads may share it: the client runs in its own."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = server_root(url)
        self.api_key = api_key.strip() if api_key else None
        self._cleanup = AsyncExitStack()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            opening = open_client(url, api_key, timeouts=_TIMEOUT)
            self._client = self._wait_for(self._cleanup.enter_async_context(opening))
            model = self._client.model
            if model.context is None:
                raise UserError(f"{self.url} is not a thinkserve server.")
        except BaseException:
            self.__exit__()
            raise
        self.model, self.model_source, self.max_model_len = model.name, model.source, model.context

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._wait_for(self._cleanup.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def greedy(self, prompts: list[str], tokens: int, **fields: Any) -> list[dict[str, Any]]:
        """See `Client.greedy`."""
        return self._wait_for(self._client.greedy(prompts, tokens, **fields))

    def _wait_for(self, call: Coroutine[Any, Any, _Value]) -> _Value:
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        except UserError as error:
            # The commands that use this also use `AdminClient`, whose errors start with a capital.
            text = str(error)
            is_url = text.startswith(self.url)
            raise UserError(text if is_url else text[0].upper() + text[1:]) from None
        finally:
            future.cancel()  # After Ctrl-C, this ends the request on the server too.
