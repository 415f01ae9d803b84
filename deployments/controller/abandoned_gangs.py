"""Free the GPUs of a gang that Serve has lost track of.

A restarted Serve controller learns of a gang's placement group from the gang's replicas. If all of
them die before they answer, it never removes the group, and their replacements wait for ever.
"""

import asyncio
import logging
from collections.abc import Container
from typing import Any

import ray

from cluster.transport.fleet import Fleet
from deployments.patches.gang_placement import gang_id_in, groups_with_actors

logger = logging.getLogger("ray.serve")

_PERIOD_S = 10
_HOLDS_RESOURCES = ("CREATED", "RESCHEDULING")


async def free_abandoned_gangs(application: str, deployment: str, engines: Fleet[Any]) -> None:
    """A placement group must be found empty twice, since Serve makes it before its actors."""
    empty: set[str] = set()
    while True:
        await asyncio.sleep(_PERIOD_S)
        serving = {member.group for member, _ in engines.linked.values()}
        try:
            found = await asyncio.to_thread(_without_actors, application, deployment, serving)
            earlier, empty = empty, found
            for name in earlier & empty:
                await asyncio.to_thread(_remove, name)
        except Exception as error:  # The GCS may be down, or Serve may have removed it first.
            logger.warning("Cannot check for abandoned placement groups. %s", error)


def _without_actors(application: str, deployment: str, serving: Container[str]) -> set[str]:
    not_serving = {
        group_id: group["name"]
        for group_id, group in ray.util.placement_group_table().items()
        if (gang := gang_id_in(group["name"], application, deployment))
        and gang not in serving
        and group["state"] in _HOLDS_RESOURCES
    }
    if not not_serving:
        return set()
    return {not_serving[group_id] for group_id in not_serving.keys() - groups_with_actors()}


def _remove(name: str) -> None:
    logger.warning("Removing the placement group %s, whose replicas are all gone.", name)
    ray.util.remove_placement_group(ray.util.get_placement_group(name))
