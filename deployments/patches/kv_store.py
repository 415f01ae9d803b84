"""Ray's key-value store, which has no public API.

It is part of the GCS, so it outlives every actor. With GCS fault tolerance it outlives the head.
"""

import asyncio
from collections.abc import Awaitable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ray.exceptions import RayError
from ray.experimental.internal_kv import internal_kv_get_gcs_client

_NAMESPACE = b"thinkserve"

Reply = TypeVar("Reply")


class KvStore:
    """The keys under one prefix. A call raises `ConnectionError` if the GCS does not answer."""

    def __init__(self, prefix: str, timeout_s: float) -> None:
        self._prefix = prefix.encode()
        self._options = {"namespace": _NAMESPACE, "timeout": timeout_s}
        self._gcs = internal_kv_get_gcs_client()

    async def get(self, key: str) -> bytes | None:
        return await _reply(self._gcs.async_internal_kv_get(self._full(key), **self._options))

    async def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        """Returns whether the key is new."""
        call = self._gcs.async_internal_kv_put(self._full(key), value, overwrite, **self._options)
        return bool(await _reply(call))

    async def delete(self, key: str) -> None:
        await _reply(self._gcs.async_internal_kv_del(self._full(key), False, **self._options))

    async def keys(self, prefix: str) -> list[str]:
        keys = await _reply(self._gcs.async_internal_kv_keys(self._full(prefix), **self._options))
        return [key.removeprefix(self._prefix).decode() for key in keys]

    def _full(self, key: str) -> bytes:
        return self._prefix + key.encode()


class BlockingKvStore:
    """`KvStore` for the builder, which may or may not be called from an event loop."""

    def __init__(self, prefix: str, timeout_s: float) -> None:
        self._store = KvStore(prefix, timeout_s)

    def get(self, key: str) -> bytes | None:
        return _wait_for(self._store.get(key))

    def put(self, key: str, value: bytes) -> None:
        _wait_for(self._store.put(key, value))


def _wait_for(call: Coroutine[None, None, Reply]) -> Reply:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, call).result()


async def _reply(call: Awaitable[Reply]) -> Reply:
    try:
        return await call
    except RayError as error:
        raise ConnectionError(f"Ray's key-value store did not answer. {error}") from error
