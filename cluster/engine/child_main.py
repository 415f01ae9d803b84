"""The main module of the processes that vLLM spawns for a rank. It runs before they import vLLM.

Otherwise each would first import Ray's worker script, as that is its parent's main module.
"""

import multiprocessing
import sys

import setproctitle

from cluster import collector, huge_pages

CORE_NAME = "EngineCore"
"""How vLLM begins the name of a core's process. The others are workers."""


def use_for_spawned_processes() -> None:
    sys.modules["__main__"].__spec__ = __spec__


def _prepare_core() -> None:
    from cluster.engine.output_thread_patch import send_outputs_at_once  # This imports vLLM.

    send_outputs_at_once()
    huge_pages.move_heap()


if __name__ == "__mp_main__":
    # The library finds room for a title only until the first variable changes, and vLLM's
    # imports change several. `ps` would then show a core as `python`.
    setproctitle.getproctitle()
    collector.collect_rarely_until_frozen()
    if multiprocessing.current_process().name.startswith(CORE_NAME):
        _prepare_core()
