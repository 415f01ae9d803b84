"""Number the groups of one rank, for `X-data-parallel-rank` and for the ports of KV events."""

import asyncio
import itertools
from urllib.parse import quote

import ray
from ray import serve

from deployments.patches.kv_store import KvStore

_STORE_TIMEOUT_S = 60


async def dense_rank_of(nnodes: int) -> int:
    """The lowest number that no other group holds, so a replacement gets its predecessor's."""
    replica = serve.get_replica_context()
    if nnodes == 1:
        return replica.rank.rank
    # Serve numbers replicas as they are placed, so the numbers of two gangs may interleave.
    prefix = f"dense-rank/{quote(replica.app_name, safe='')}/{replica.deployment}/"
    return await claim_lowest(KvStore(prefix, _STORE_TIMEOUT_S), replica.gang_context.pg_name)


async def claim_lowest(store: KvStore, placement_group: str) -> int:
    """A number's holders take successive keys, as the store can create a key only once."""
    number = 0
    while not await _claim(store, number, placement_group):
        number += 1
    return number


async def _claim(store: KvStore, number: int, placement_group: str) -> bool:
    for turn in itertools.count():
        if await store.put(key := f"{number}/{turn}", placement_group.encode(), overwrite=False):
            return True
        if await asyncio.to_thread(_exists, (await store.get(key) or b"").decode()):
            break
    return False


def _exists(placement_group: str) -> bool:
    try:
        ray.util.get_placement_group(placement_group)
    except ValueError:
        return False
    return True
