"""Follow what Serve says of the models whose engines are not up."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from ray.exceptions import RayError

from cluster.config import ENGINE, deployment_name
from deployments.gateway.catalog import Catalog
from deployments.patches.serve_wake import StartStatus

_PERIOD_S = 1


async def watch_starts(
    catalog: Catalog, ask: Callable[[], Awaitable[Mapping[str, StartStatus]]]
) -> None:
    """Serve pushes only the replicas that run, so the rest is polled."""
    while True:
        with suppress(RayError):  # Serve's controller is restarting.
            are_all_up = all(model.engines.state == "ready" for model in catalog.wanted.values())
            statuses = {} if are_all_up else await ask()
            for name, model in catalog.wanted.items():
                model.engines.note(statuses.get(deployment_name(ENGINE, name), StartStatus()))
        await asyncio.sleep(_PERIOD_S)
