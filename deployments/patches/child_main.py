"""Stand in for Ray's worker script as the main module of the processes that vLLM spawns.

A spawned process first imports its parent's main module, and so each would import all of Ray. This
module runs there instead, before vLLM is imported.
"""

import sys

import setproctitle

from deployments import collector, lifeline


def use_for_spawned_processes() -> None:
    """Those processes, and the ones that they spawn, then also die with this one."""
    lifeline.offer()
    sys.modules["__main__"].__spec__ = __spec__


if __name__ == "__mp_main__":
    lifeline.die_with_owner()
    # setproctitle writes over the process's environment, and must find it before a variable
    # changes. vLLM's imports change several, and `ps` would then show a core as `python`.
    setproctitle.getproctitle()
    collector.collect_rarely_until_frozen()
