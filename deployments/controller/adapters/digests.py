"""Which files each entry of `lora_modules` stands for: those that a deploy's first rank read.

Requests name such an entry by its path alone, and its files may be overwritten at any time.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from cluster.config import ENGINE
from deployments.controller.fanout import FanoutContext
from deployments.controller.records import prefix_of, store_timeout

_BY_DEPLOY = TypeAdapter(dict[str, dict[str, str]])


class ModuleDigests:
    """It has its own record and lock, so that a rank can start during a long load."""

    def __init__(self, context: FanoutContext) -> None:
        self._records, self._record = context.records, f"{prefix_of(context.model)}lora-modules"
        self._deploy = context.config_hashes[ENGINE]
        self._by_deploy: dict[str, dict[str, str]] = {}
        self._lock = asyncio.Lock()

    @property
    def by_name(self) -> dict[str, str]:
        return self._by_deploy.get(self._deploy, {})

    async def start(self) -> None:
        with suppress(ValidationError):  # The running ranks report theirs again.
            self._by_deploy = _BY_DEPLOY.validate_json(
                await self._records.load(self._record) or b"{}"
            )

    async def learn(self, digests: Mapping[str, str]) -> None:
        """Take a rank's digests for the entries that have none yet."""
        async with self._lock:
            if digests.keys() - self.by_name.keys():
                await self._store(self._by_deploy | {self._deploy: {**digests, **self.by_name}})

    async def forget_other_deploys(self) -> None:
        async with self._lock:
            if self._by_deploy.keys() - {self._deploy}:
                await self._store({self._deploy: self.by_name})

    async def _store(self, by_deploy: dict[str, dict[str, str]]) -> None:
        async with store_timeout():
            await self._records.save(self._record, _BY_DEPLOY.dump_json(by_deploy))
        self._by_deploy = by_deploy
