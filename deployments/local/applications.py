"""Which Ray this process uses, and what Serve knows of its applications."""

import os
import sys
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle

from cluster.config import GATEWAY


def names_a_cluster() -> bool:
    """Whether the command line or the environment gives the address of a running Ray."""
    has_flag = any(word == "-a" or word.startswith("--address") for word in sys.argv[1:])
    return has_flag or os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def serve_details() -> dict[str, Any]:
    """There are no applications before Serve starts, or after it stops."""
    with suppress(ray.exceptions.RayActorError):
        # Looking for a client would start a Ray if there were none.
        if ray.is_initialized() and (client := _get_global_client(False)):
            return client.get_serve_details()
    return {"applications": {}}


def gateway_deployments() -> dict[str, Any]:
    """The Gateway deployment of each application that has one."""
    found = {name: each["deployments"] for name, each in serve_details()["applications"].items()}
    return {name: each[GATEWAY] for name, each in found.items() if GATEWAY in each}


def gateway_handle(application: str) -> DeploymentHandle:
    return serve.get_deployment_handle(GATEWAY, application, _check_exists=False)
