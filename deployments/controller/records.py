"""What the Controller keeps in a key-value store, where only the newest Controller can change it.

Serve starts a Controller before the one that it replaces has exited. So each takes the next *term*
and writes under it, as `DEPLOYED_AT/NAME/TERM`. A reader takes the highest term, and a write counts
only if its term is still the newest afterwards.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Protocol, Self
from urllib.parse import quote

STORE_TIMEOUT_S = 4
"""Below the time that a Gateway waits for the Controller, so that its 503 names the cause."""

_TERMS, _MODELS = "term", "models/"


@asynccontextmanager
async def store_timeout() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(STORE_TIMEOUT_S):
            yield
    except TimeoutError:
        raise ConnectionError("Ray's key-value store did not answer.") from None


def prefix_of(model: str) -> str:
    """How the names of one model's records begin."""
    return model and f"{_MODELS}{quote(model, safe='')}/"


class Store(Protocol):
    """A call raises `ConnectionError` if the store does not answer."""

    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        """Returns whether the key is new."""

    async def delete(self, key: str) -> None: ...

    async def keys(self, prefix: str) -> list[str]: ...


class Replaced(ConnectionError):
    """A newer Controller has taken the records over."""


class Records:
    def __init__(self, store: Store, deployed_at: int) -> None:
        self._store, self._deployed_at = store, deployed_at
        self._term = 0
        self._saved_names: set[str] = set()

    @classmethod
    async def take_over(cls, store: Store, deployed_at: int) -> Self:
        """Open the records of the application that was created at `deployed_at`.

        `store` is that of the application's name. Any other records in it are those of an
        application that was deleted, and are removed.
        """
        for key in await store.keys(""):
            if not key.startswith(f"{deployed_at}/"):
                await store.delete(key)
        records = cls(store, deployed_at)
        records._term = max(await records._terms_of(_TERMS), default=0) + 1
        while not await store.put(records._key(_TERMS, records._term), b"", overwrite=False):
            records._term += 1
        await records._delete_earlier(_TERMS)
        return records

    async def load(self, name: str) -> bytes | None:
        terms = await self._terms_of(name)
        return await self._store.get(self._key(name, max(terms))) if terms else None

    async def save(self, name: str, value: bytes) -> None:
        """Once this returns, every later Controller loads `value` or a newer one."""
        await self._store.put(self._key(name, self._term), value)
        await self.check_not_replaced()
        if name not in self._saved_names:
            await self._delete_earlier(name)
            self._saved_names.add(name)

    async def keep_only(self, models: Iterable[str]) -> None:
        """A model that was removed must not find its live values if it comes back."""
        kept = tuple(f"{self._deployed_at}/{prefix_of(each)}" for each in models if each)
        for key in await self._store.keys(f"{self._deployed_at}/{_MODELS}"):
            if not key.startswith(kept):
                await self._store.delete(key)

    async def check_not_replaced(self) -> None:
        if max(await self._terms_of(_TERMS), default=0) != self._term:
            raise Replaced("A newer Controller has taken over.")

    async def _terms_of(self, name: str) -> list[int]:
        prefix = self._key(name, "")
        terms = (key.removeprefix(prefix) for key in await self._store.keys(prefix))
        return [int(term) for term in terms if term.isdecimal()]

    async def _delete_earlier(self, name: str) -> None:
        for term in await self._terms_of(name):
            if term < self._term:
                await self._store.delete(self._key(name, term))

    def _key(self, name: str, term: int | str) -> str:
        return f"{self._deployed_at}/{name}/{term}"
