"""Which way requests come in, and why. The ready message says both."""

import os
from collections.abc import Sequence

from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY

DIRECT = "Requests go straight to the Gateways, with no proxy, which is the fastest way."
ON_THE_POD = "Requests go straight to a pod's Gateways. A pod with none passes them on."

_REASON_VARIABLE = "THINKSERVE_WHY_PROXY"
"""The Gateways inherit it from the process that starts Ray."""
_NOT_OUR_START = "Ray was started by a Serve config, or was running already"


def why_proxy(setting: str, owns_serve: bool, argv: Sequence[str]) -> str:
    """Empty if a start of our own Ray needs no proxy. `setting` is `gateway.ingress`."""
    flags = [word.partition("=")[0] for word in argv if word.startswith("-")]
    if RAY_SERVE_ENABLE_HA_PROXY:
        return "RAY_SERVE_ENABLE_HA_PROXY is set"
    if setting == "proxy":
        return "gateway.ingress is `proxy`"
    if owns_serve:
        return ""
    if flags:
        return f"`serve run` was given {flags[0]}. With no flags, they go straight to the Gateways"
    return "this program starts Serve itself"


def remember(reason: str) -> None:
    os.environ[_REASON_VARIABLE] = reason


def through_a_proxy(reason: str = "") -> str:
    reason = reason or os.getenv(_REASON_VARIABLE, _NOT_OUR_START)
    way = "Serve's HAProxy" if RAY_SERVE_ENABLE_HA_PROXY else "Serve's proxy, which is slower"
    return f"Requests come through {way}, because {reason}."
