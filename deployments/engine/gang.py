"""The replicas of a gang find each other through Ray's store, and agree on their ranks."""

import asyncio
import json
import logging
import socket
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

import ray
from ray import serve

from cluster.transport.discovery import node_ip, replica_id
from cluster.transport.link import Address
from deployments.engine.rank_nodes import RankNodes
from deployments.patches.kv_store import KvStore

logger = logging.getLogger("ray.serve")

_STORE_TIMEOUT_S = 60
_POLL_S = 0.1


class Arrival(NamedTuple):
    """What each replica announces. Its rank is its position among the sorted announcements.

    Serve's own ranks may alternate between nodes, and DeepEP expects a node's to be consecutive.
    """

    node: str
    gpus: list[int]
    replica: str
    host: str
    port: int
    link: Address | None = None
    """Where the other nodes of its rank reach it, if the rank spans nodes."""


@dataclass(frozen=True)
class Placement:
    """One replica's place in its group."""

    group: str
    rank: int = 0
    options: dict[str, Any] = field(default_factory=lambda: {"data_parallel_size": 1})
    """The vLLM options that put it there."""
    nodes: tuple[str, ...] = ()
    """Where each rank of the group runs."""
    node_rank: int = 0
    """Its place among the nodes of its rank. Only node 0 has an engine core."""


async def find_placement(rank_nodes: RankNodes | None) -> Placement:
    """With `rank_nodes`, the gang is one rank that spans nodes, and this links them."""
    gang = serve.get_replica_context().gang_context
    if gang is None:
        return Placement(group=replica_id())
    node = ray.get_runtime_context().get_node_id()
    gpus = [int(gpu) for gpu in ray.get_gpu_ids() if str(gpu).isdecimal()]
    link = await rank_nodes.listen(node_ip()) if rank_nodes else None
    arrival = Arrival(node, gpus, replica_id(), node_ip(), reserve_port(node_ip()), link)
    await _store().put(str(gang.rank), _encoded(arrival))
    arrivals = sorted([await _await_arrival(member) for member in range(gang.world_size)])
    if rank_nodes is None:
        return placement_of(replica_id(), gang.gang_id, arrivals)
    await rank_nodes.connect([each.link for each in arrivals if each.link])
    if arrival == arrivals[0] and (count := len({each.node for each in arrivals})) < len(arrivals):
        logger.warning("engine.nnodes is %d, but Ray put the rank on %d.", len(arrivals), count)
    return placement_in_rank(replica_id(), gang.gang_id, arrivals)


def placement_of(replica: str, group: str, arrivals: Sequence[Arrival]) -> Placement:
    ranks = sorted(arrivals)
    rank = [arrival.replica for arrival in ranks].index(replica)
    options = {
        "data_parallel_rank": rank,
        "data_parallel_address": ranks[0].host,
        "data_parallel_rpc_port": ranks[0].port,
    }
    return Placement(group, rank, options, tuple(arrival.node for arrival in ranks))


def placement_in_rank(replica: str, group: str, arrivals: Sequence[Arrival]) -> Placement:
    """For a gang that is one rank, with a replica on each of its nodes."""
    nodes = sorted(arrivals)
    node_rank = [arrival.replica for arrival in nodes].index(replica)
    options = {
        "data_parallel_size": 1,
        "node_rank": node_rank,
        "master_addr": nodes[0].host,
        "master_port": nodes[0].port,
    }
    return Placement(group, options=options, node_rank=node_rank)


async def forget_arrival() -> None:
    """Call once the engine has booted: by then every rank has read it."""
    if gang := serve.get_replica_context().gang_context:
        await _store().delete(str(gang.rank))


def _store() -> KvStore:
    return KvStore(f"gang/{serve.get_replica_context().gang_context.gang_id}/", _STORE_TIMEOUT_S)


def reserve_port(host: str) -> int:
    """A port for vLLM, which binds it only many seconds later.

    The socket stays bound and never listens. The kernel then gives its port to nobody who asks for
    any free one, but vLLM, which names it, can still bind it.
    """
    reservation = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    reservation.bind((host, 0))
    port = reservation.getsockname()[1]
    reservation.detach()  # Kept until this process ends.
    return port


async def _await_arrival(member: int) -> Arrival:
    # No timeout: if one replica fails, Serve stops the whole gang.
    while True:
        if stored := await _store().get(str(member)):
            return _decoded(stored)
        await asyncio.sleep(_POLL_S)


def _encoded(arrival: Arrival) -> bytes:
    link = arrival.link and astuple(arrival.link)
    return json.dumps([*arrival[:-1], link], default=bytes.hex).encode()


def _decoded(stored: bytes) -> Arrival:
    node, gpus, replica, host, port, link = json.loads(stored)
    address = link and Address(link[0], link[1], *map(bytes.fromhex, link[2:]))
    return Arrival(node, gpus, replica, host, port, address)
