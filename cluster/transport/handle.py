"""Typed calls through a Serve handle, for those that are too rare to need a link."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Generic

from cluster.transport.rpc import Args, Reply, Service


class Handle(Generic[Service]):
    def __init__(self, deployment_handle: Any) -> None:
        self._handle = deployment_handle

    async def call(
        self, method: Callable[[Service, *Args], Awaitable[Reply]], *args: *Args
    ) -> Reply:
        response = getattr(self._handle, method.__name__).remote(*args)
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()  # Or Serve would still deliver it, perhaps much later.
            raise
