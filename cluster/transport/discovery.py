"""Publish a replica's address through Serve, and follow the addresses of a deployment."""

from typing import Any

import ray
from ray import serve

from cluster.patches.long_poll import watch_replicas
from cluster.transport.fleet import Fleet, Member

_METADATA_KEY = "thinkserve"


def replica_id() -> str:
    return serve.get_replica_context().replica_id.unique_id


def node_ip() -> str:
    return ray.util.get_node_ip_address()


def metadata_of(member: Member) -> dict[str, Any]:
    """What a replica returns from `record_replica_metadata`, to be found by `follow`."""
    return {_METADATA_KEY: member}


def follow(deployment: str, group: str | None = None, model: str = "") -> Fleet[Any]:
    """A fleet of the running replicas of a deployment of this application, or of one group.

    `model` is as for `Fleet`.
    """
    fleet: Fleet[Any] = Fleet(model)

    def update(metadata: list[dict[str, Any]]) -> None:
        members = (entry[_METADATA_KEY] for entry in metadata if _METADATA_KEY in entry)
        fleet.update(member for member in members if group in (None, member.group))

    fleet.on_close = watch_replicas(deployment, update)
    return fleet
