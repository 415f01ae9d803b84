"""The main module of the processes that vLLM spawns for a rank. It runs before they import vLLM.

Otherwise each would first import Ray's worker script, as that is its parent's main module.
"""

import sys

from cluster import collector


def use_for_spawned_processes() -> None:
    sys.modules["__main__"].__spec__ = __spec__


if __name__ == "__mp_main__":
    collector.collect_rarely_until_frozen()
