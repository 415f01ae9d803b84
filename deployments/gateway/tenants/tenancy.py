"""Everything that one Gateway keeps about tenants. A server with none has no `Tenancy`."""

import asyncio
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from cluster.transport.handle import Handle
from cluster.transport.rpc import Peer
from deployments.controller.tenants.service import (
    OTHERS,
    GatewayReport,
    OpenChoices,
    Overview,
    TenantStore,
)
from deployments.gateway.config import GatewaySettings
from deployments.gateway.tenants.account import TenantAccount
from deployments.gateway.tenants.config import MAX_TENANTS, TenantSettings
from deployments.gateway.tenants.identity import Directory
from deployments.gateway.tenants.limits import Limits
from deployments.gateway.tenants.watched_file import WatchedFile

_LAST_REPORT_S = 2


def has_tenants(settings: GatewaySettings, plain_keys: int) -> bool:
    return bool(settings.tenants_file or settings.tenant_header or plain_keys > 1)


class NoTenants:
    """Tells the Controller, once, that there is nothing to ask for."""

    async def report_usage(self, file_read_at: float) -> None:
        return None


class Tenancy:
    def __init__(
        self,
        settings: GatewaySettings,
        plain_keys: Sequence[str],
        peers: Callable[[], Mapping[str, Peer[Any]]],
        controller: Handle[TenantStore],
    ) -> None:
        path = settings.tenants_file
        self.directory = Directory(plain_keys, path is not None, settings.tenant_header)
        self.accounts = {name: TenantAccount(name) for name in self.directory.names}
        self.limits = Limits(peers)
        self.file = WatchedFile(path, self._replace, controller) if path else None
        self._controller = controller
        self._counter_id = uuid.uuid4().hex
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        if self.file:
            await self.file.check()
            self._tasks = [asyncio.create_task(each.run()) for each in (self.file, self.limits)]

    async def catch_up(self) -> None:
        """Learn what a Gateway that has been running would know. The Controller must be up."""
        if self.file:
            await self.file.check()
            await self.limits.exchange()

    async def close(self) -> None:
        """Have the Controller collect the last seconds' usage, if it is still there."""
        for task in self._tasks:
            task.cancel()
        with suppress(Exception):
            await self.overview(_LAST_REPORT_S)

    def account_of(self, name: str) -> TenantAccount:
        """A header may bring any number of names, so the late ones share one account."""
        if name not in self.accounts and len(self.accounts) >= MAX_TENANTS:
            name = OTHERS
        if name not in self.accounts:
            self.accounts[name] = TenantAccount(name)
        return self.accounts[name]

    async def report_usage(self, file_read_at: float) -> GatewayReport:
        choices: dict[str, OpenChoices] = {}
        for name, account in self.accounts.items():
            if account.requests:
                account.count()
                choices[name] = account.choices()
        file = self.file
        return GatewayReport(
            self._counter_id,
            {name: each.usage for name, each in self.accounts.items() if any(each.usage)},
            choices,
            names_are_listed=file is not None or self.directory.header is None,
            file_error=file.error if file else None,
            newer_file=file.good if file and file.good.read_at > file_read_at else None,
        )

    async def overview(self, timeout_s: float) -> Overview:
        """The whole deployment's. Raises if the Controller does not answer in time."""
        async with asyncio.timeout(timeout_s):
            return await self._controller.call(TenantStore.tenants_overview)

    def _replace(self, listed: dict[str, TenantSettings]) -> None:
        self.directory.replace(listed)
        self.accounts |= {name: TenantAccount(name) for name in listed if name not in self.accounts}
        for name, account in self.accounts.items():
            settings = self.directory.tenant(name).settings
            account.set_limits(settings.tokens_per_minute, settings.max_requests)
        self.limits.limited = {n: each for n, each in self.accounts.items() if each.has_limits}
