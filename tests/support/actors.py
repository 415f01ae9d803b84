"""Find the processes behind a server's replicas, from what Serve logs."""

import re
from contextlib import suppress

import psutil

from tests.support import forks


def processes_titled(server, title):
    found = []
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            if title in " ".join(process.cmdline()):
                found.append(process)
    return found


def replica_process(server, deployment):
    """The newest live replica of a deployment."""
    found = processes_titled(server, f"ServeReplica:default:{deployment}")
    return max(found, key=psutil.Process.create_time)


def rank_actor(server, group, rank):
    (pid,) = set(re.findall(rf"pid=(\d+).*Rank {rank} of group {group} is ready", server.log))
    return psutil.Process(int(pid))


def follower_actor(server, group):
    (pid,) = set(re.findall(rf"pid=(\d+).*Node 1 of group {group} is ready", server.log))
    return psutil.Process(int(pid))


def workers_in(actor):
    """Those of a follower, or those under a leader's core."""
    children = forks.children(actor)
    processes = [*children, *(each for child in children for each in forks.children(child))]
    workers = [each for each in processes if "VLLM::Worker" in " ".join(each.cmdline())]
    assert workers
    return workers


def node_of(server, actor):
    raylets = processes_titled(server, "raylet/raylet ")
    return next(raylet for raylet in raylets if actor in forks.children(raylet))


def engine_core(actor):
    (core,) = (
        child for child in forks.children(actor) if "EngineCore" in " ".join(child.cmdline())
    )
    return core


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def groups_up(server):
    return {labels["group"] for labels, up in server.admin.metric("thinkserve_engine_up") if up}


def groups_serving(server):
    """The groups whose two ranks both answer."""
    up = [labels["group"] for labels, value in server.admin.metric("thinkserve_engine_up") if value]
    return {group for group in up if up.count(group) == 2}
