"""End an Engine actor, and with it its core and workers, when its node's raylet dies.

Ray's own check for that does not run while the actor waits for a GCS that is gone too. The GPUs
would stay taken until that wait timed out, which on KubeRay can take ten minutes.
"""

import os
import select
import threading

_VARIABLE = "RAY_RAYLET_PID"


def exit_with_raylet() -> None:
    try:
        raylet = os.pidfd_open(int(os.environ[_VARIABLE]))
    except (AttributeError, KeyError, OSError):  # On an old kernel, only Ray's check is left.
        return

    def wait_and_exit() -> None:
        poll = select.poll()
        poll.register(raylet, select.POLLIN)
        poll.poll()
        os._exit(1)

    threading.Thread(target=wait_and_exit, name="raylet-watch", daemon=True).start()
