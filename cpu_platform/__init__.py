"""A vLLM platform, in plain torch, that runs the official wheel on hosts with no accelerator."""

import os
from collections.abc import Callable


def register() -> str | None:
    """The entry point: name our platform only where vLLM finds none of its own."""
    from vllm.platforms import builtin_platform_plugins

    if any(_finds_platform(detect) for detect in builtin_platform_plugins.values()):
        return None
    # Given an empty list of devices, as under Ray, vLLM assumes that Triton works.
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "").strip():
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return "cpu_platform.platform.TorchCpuPlatform"


def _finds_platform(detect: Callable[[], str | None]) -> bool:
    try:
        return detect() is not None
    except Exception:  # vLLM, too, treats a failed detection as an absent device
        return False
