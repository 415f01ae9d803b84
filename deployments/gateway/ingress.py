"""How requests reach a Gateway, and why, in the words of the ready message."""

import os
from dataclasses import dataclass, field

from deployments.patches import ray_start

DIRECT = "Requests go straight to the Gateways, with no proxy, which is the fastest way."
ON_THE_POD = "Requests go straight to a pod's Gateways. A pod with none passes them on."

_REASON_VARIABLE = "THINKSERVE_WHY_PROXY"
"""The Gateways inherit it from the process that starts Ray."""
_NOT_OUR_START = "Ray was started by a Serve config, or was running already"


@dataclass(frozen=True)
class Greeting:
    """What a Gateway serves and how it receives requests, for the ready message."""

    model: str
    way_in: str
    needs_key: bool
    has_chat_template: bool
    tenants_file: str | None = None
    tenant_header: str | None = None
    failures: dict[str, str] = field(default_factory=dict)
    """The models whose engines run but which the Gateway cannot serve, each with the reason."""


def announce_proxy(reason: str) -> None:
    """Tell the Gateways of the Ray that this process is about to start why they have a proxy."""
    os.environ[_REASON_VARIABLE] = reason


def through_a_proxy(reason: str = "") -> str:
    reason = reason or os.getenv(_REASON_VARIABLE, _NOT_OUR_START)
    way = "Serve's HAProxy" if ray_start.USES_HAPROXY else "Serve's proxy, which is slower"
    return f"Requests come through {way}, because {reason}."
