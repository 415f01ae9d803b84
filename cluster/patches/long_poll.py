"""Watch a deployment's replicas with the long poll of Serve's routers, as no public call does."""

import asyncio
from collections.abc import Callable
from typing import Any

from ray import serve
from ray.serve._private.common import DeploymentID
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
from ray.serve.context import _get_global_client


def watch_replicas(
    deployment: str, on_change: Callable[[list[dict[str, Any]]], None]
) -> Callable[[], None]:
    """Call `on_change` with the metadata of every running replica, now and after each change.

    `deployment` is in the calling replica's application. The poll outlives a restart of Serve's
    controller, to which Ray repeats the call. Returns the function that stops it.
    """

    def update(targets: Any) -> None:
        on_change([replica.replica_metadata for replica in targets.running_replicas])

    context = serve.get_replica_context()
    topic = LongPollNamespace.DEPLOYMENT_TARGETS, DeploymentID(deployment, context.app_name)
    client = LongPollClient(
        _get_global_client()._controller,
        {topic: update},
        call_in_event_loop=asyncio.get_running_loop(),
        client_id=f"{context.replica_id.unique_id}:{deployment}",
    )
    return client.stop
