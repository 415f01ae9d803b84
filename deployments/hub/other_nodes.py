"""Copy a model's small files from another node's cache. A head pod has no model volume."""

from contextlib import suppress

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deployments.hub import cache
from deployments.hub.repos import Repo

_REPLY_TIMEOUT_S = 60


def copy_small_files(repo: Repo) -> None:
    """Does nothing if no node has them."""
    here = ray.get_runtime_context().get_node_id()
    read = ray.remote(num_cpus=0, max_retries=0)(cache.read_small_files)
    for node in ray.nodes():
        if node["Alive"] and node["NodeID"] != here:
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            with suppress(RayError, OSError):  # The node has left, or our cache is read-only.
                reply = read.options(scheduling_strategy=there).remote(repo)
                if files := ray.get(reply, timeout=_REPLY_TIMEOUT_S):
                    return cache.write_small_files(repo, files)
    return None
