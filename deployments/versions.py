"""The versions of Ray and vLLM whose internals thinkserve relies on."""

from collections.abc import Iterator
from importlib.metadata import version

import ray

PINNED = {"ray": "2.61.0", "vllm": "0.35.0"}


def problems() -> Iterator[str]:
    # vLLM takes seconds to import, so its version is read from its metadata.
    for package, installed in (("ray", ray.__version__), ("vllm", version("vllm"))):
        if installed.partition("+")[0] != PINNED[package]:
            yield (
                f"{package} {installed} is installed, and thinkserve relies on the internals of "
                f"{PINNED[package]}. Install {package}=={PINNED[package]} on every node."
            )
