"""What the builder can tell about the machine that it runs on."""

import os
import socket
from pathlib import Path

import psutil
import ray
from vllm.platforms import current_platform

from deployments.local.applications import names_a_cluster
from deployments.patches import ray_start
from deployments.settings.sizing.nodes import GPUS, Gpu, Nodes
from ubatch.gpu.checks import host_problems
from ubatch.gpu.deepep_limits import LOW_LATENCY


def is_local_start() -> bool:
    """Whether Ray starts, or has started, for this application alone, and so cannot grow."""
    if ray.is_initialized():
        if ray_start.started_ray():
            return True
        # A config file's builder runs in a task, under the `serve run` that started Ray, if any.
        return any(_is_serve_run(parent) for parent in psutil.Process().parents())
    if names_a_cluster():
        return False
    return os.environ.get("RAY_ADDRESS") == "local" or not ray_start.finds_running_ray()


def gpu_count() -> int:
    if ray.is_initialized():  # A task sees only the GPUs that it reserved.
        here = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == here)
        return int(node["Resources"].get("GPU", 0))
    return 0 if current_platform.is_cpu() else current_platform.device_count()


def gpu_memory_bytes() -> int:
    return current_platform.get_device_total_memory()


def as_nodes() -> Nodes | None:
    """This machine as a cluster of one node, whose GPUs are like its first. None if it has none."""
    if not (gpus := gpu_count()) or not (capability := current_platform.get_device_capability()):
        return None
    gpu = Gpu(current_platform.get_device_name(), capability.to_int(), gpu_memory_bytes() // 2**20)
    kind = next((kind for kind, known in GPUS.items() if known.name == gpu.name), gpu.name)
    return Nodes(1, gpus, kind, gpu)


def can_run_deep_ep(gpus: int) -> bool:
    """Whether DeepEP works on these GPUs. It maps their memory, so every pair needs NVLink."""
    if gpus < 2 or any(host_problems(LOW_LATENCY)):
        return False
    physical = [current_platform.device_id_to_physical_device_id(gpu) for gpu in range(gpus)]
    return current_platform.is_fully_connected(physical)


def free_memory_bytes() -> int:
    return min(psutil.virtual_memory().available, ray_start.memory_limit_bytes())


def why_cannot_listen(host: str, port: int) -> str:
    """The error that listening on this address would give, or "" if it is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError) as error:
        return str(error).partition(" (while")[0]
    return ""


def _is_serve_run(process: psutil.Process) -> bool:
    try:
        words = [Path(word).name for word in process.cmdline()[:3]]
    except psutil.Error:
        return False
    return words[-2:] == ["serve", "run"]
