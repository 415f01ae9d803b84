"""Free the GPUs of a gang that Serve has lost track of.

A restarted Serve controller learns of a gang's placement group from the gang's replicas. If all of
them die before they answer, it never removes the group, and their replacements wait for ever.
"""

import asyncio
import logging
import re
from collections.abc import Container
from typing import Any

import ray
from ray.serve._private.common import GANG_PG_NAME_PREFIX
from ray.serve._private.constants import SERVE_NAMESPACE
from ray.util.state import list_actors
from ray.util.state.common import RAY_MAX_LIMIT_FROM_API_SERVER

from cluster.config import ENGINE
from cluster.transport.fleet import Fleet

logger = logging.getLogger("ray.serve")

_PERIOD_S = 10
_HOLDS_RESOURCES = ("CREATED", "RESCHEDULING")


async def free_abandoned_gangs(application: str, engines: Fleet[Any]) -> None:
    """A placement group must be found empty twice, since Serve makes it before its actors."""
    empty: set[str] = set()
    while True:
        await asyncio.sleep(_PERIOD_S)
        serving = {member.group for member, _ in engines.linked.values()}
        try:
            earlier, empty = empty, await asyncio.to_thread(_without_actors, application, serving)
            for name in earlier & empty:
                await asyncio.to_thread(_remove, name)
        except Exception as error:  # Only the dashboard lists actors, and it may be down.
            logger.warning("Cannot check for abandoned placement groups. %s", error)


def _without_actors(application: str, serving: Container[str]) -> set[str]:
    ours = re.compile(re.escape(f"{GANG_PG_NAME_PREFIX}{application}_{ENGINE}_") + r"\d+_([^_]+)")
    silent = {
        group_id: group["name"]
        for group_id, group in ray.util.placement_group_table().items()
        if (match := ours.fullmatch(group["name"]))
        and match[1] not in serving
        and group["state"] in _HOLDS_RESOURCES
    }
    if not silent:
        return set()
    alive = [("ray_namespace", "=", SERVE_NAMESPACE), ("state", "!=", "DEAD")]
    actors = list_actors(filters=alive, limit=RAY_MAX_LIMIT_FROM_API_SERVER, detail=True)
    in_use = {actor.placement_group_id for actor in actors}
    return {name for group_id, name in silent.items() if group_id not in in_use}


def _remove(name: str) -> None:
    logger.warning("Removing the placement group %s, whose replicas are all gone.", name)
    ray.util.remove_placement_group(ray.util.get_placement_group(name))
