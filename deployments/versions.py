"""The versions of Ray and vLLM whose internals thinkserve relies on."""

from collections.abc import Iterator
from importlib.metadata import version

PINNED = {"ray": "2.61.0", "vllm": "0.35.0"}


def problems() -> Iterator[str]:
    """Imports neither, as another version may lack what we import from it."""
    for package, pinned in PINNED.items():
        if (installed := version(package)).partition("+")[0] != pinned:
            yield (
                f"{package} {installed} is installed, and thinkserve relies on the internals of "
                f"{pinned}. Install {package}=={pinned} on every node."
            )
