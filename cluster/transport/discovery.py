"""Publish a replica's address through Serve, and follow the addresses of a deployment.

Serve has no public way to watch replicas, so this uses the long poll that its own routers use.
"""

import asyncio
from typing import Any

import ray
from ray import serve
from ray.serve._private.common import DeploymentID
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
from ray.serve.context import _get_global_client

from cluster.transport.fleet import Fleet, Member

_METADATA_KEY = "thinkserve"


def replica_id() -> str:
    return serve.get_replica_context().replica_id.unique_id


def node_ip() -> str:
    return ray.util.get_node_ip_address()


def metadata_of(member: Member) -> dict[str, Any]:
    """What a replica returns from `record_replica_metadata`, to be found by `follow`."""
    return {_METADATA_KEY: member}


def follow(deployment: str, group: str | None = None) -> Fleet[Any]:
    """A fleet of the running replicas of a deployment of this application, or of one group.

    The poll outlives a restart of Serve's controller, to which Ray repeats the call.
    """
    fleet: Fleet[Any] = Fleet()

    def update(targets: Any) -> None:
        metadata = (replica.replica_metadata for replica in targets.running_replicas)
        members = (entry[_METADATA_KEY] for entry in metadata if _METADATA_KEY in entry)
        fleet.update(member for member in members if group in (None, member.group))

    application = serve.get_replica_context().app_name
    topic = LongPollNamespace.DEPLOYMENT_TARGETS, DeploymentID(deployment, application)
    # We keep no reference to the client, because its pending poll holds one.
    LongPollClient(
        _get_global_client()._controller,
        {topic: update},
        call_in_event_loop=asyncio.get_running_loop(),
        client_id=f"{replica_id()}:{deployment}",
    )
    return fleet
