"""Fail the health check once Ray's GCS is gone for good.

Requests do not need the GCS, so they work until Ray ends every replica, a minute after its death.
That minute is a load balancer's time to send them elsewhere. A GCS with fault tolerance can come
back, and nothing is lost meanwhile, so it is not watched.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from deployments.gateway.http.drain import Drain
from deployments.patches import gcs_storage
from deployments.patches.kv_store import KvStore

logger = logging.getLogger("ray.serve")

_REPLY_TIMEOUT_S = 2
_PAUSE_S = 1
_MISSES = 3
"""Counted in calls and not in seconds, so that a pause of this process is not blamed on the GCS."""
_GCS_IS_LOST = (
    "Ray's GCS does not answer, and has no fault tolerance. If it has died, this server stops soon."
)


async def watch_gcs(drain: Drain) -> None:
    if await gcs_storage.is_only_in_memory():
        store = KvStore("gcs-watch/", _REPLY_TIMEOUT_S)
        await follow_replies(lambda: store.get("any"), drain, _PAUSE_S)


async def follow_replies(
    ask: Callable[[], Awaitable[object]], drain: Drain, pause_s: float
) -> None:
    """Health returns with the next reply, as the GCS may only have been slow or cut off."""
    misses = 0
    while True:
        try:
            await ask()
        except ConnectionError:
            misses += 1
        else:
            misses = 0
        if misses == _MISSES:
            logger.error(_GCS_IS_LOST)
        drain.why_unhealthy = _GCS_IS_LOST if misses >= _MISSES else ""
        await asyncio.sleep(pause_s)
