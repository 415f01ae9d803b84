"""The ranks of a gang find each other: rank 0 names an address, and Ray's store passes it on."""

import asyncio
import json
import socket
from dataclasses import dataclass, field
from typing import Any

from ray import serve
from ray.experimental import internal_kv

from cluster.discovery import node_ip, replica_id

_NAMESPACE = "thinkserve"
_POLL_S = 0.1


@dataclass(frozen=True)
class Seat:
    """One replica's place in its group."""

    group: str
    rank: int = 0
    options: dict[str, Any] = field(default_factory=lambda: {"data_parallel_size": 1})
    """The vLLM options that put it there."""


async def take_seat() -> Seat:
    gang = serve.get_replica_context().gang_context
    if gang is None:
        return Seat(group=replica_id())
    if gang.rank == 0:
        _announce(gang.gang_id)
    host, port = await _await_announcement(gang.gang_id)
    options = {
        "data_parallel_rank": gang.rank,
        "data_parallel_address": host,
        "data_parallel_rpc_port": port,
    }
    return Seat(gang.gang_id, gang.rank, options)


def forget(seat: Seat) -> None:
    """Call once the engine has booted: by then every rank has read the address."""
    internal_kv._internal_kv_del(seat.group, namespace=_NAMESPACE)


def _announce(group: str) -> None:
    host = node_ip()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as probe:
        port = probe.getsockname()[1]
    internal_kv._internal_kv_put(group, json.dumps([host, port]), namespace=_NAMESPACE)


async def _await_announcement(group: str) -> list[Any]:
    # No timeout: if rank 0 fails, Serve stops the whole gang.
    while True:
        if announcement := internal_kv._internal_kv_get(group, namespace=_NAMESPACE):
            return json.loads(announcement)
        await asyncio.sleep(_POLL_S)
