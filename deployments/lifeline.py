"""Have the kernel kill an Engine actor's descendants when the actor dies, however it dies.

The actor listens on a socket, and never accepts. Each descendant connects, and asks for SIGKILL in
place of SIGIO. The only event that can follow is the reset when the actor's socket closes. No code
has to run then, so this also ends a worker that hangs in a collective. `PR_SET_PDEATHSIG` would not
do: it fires when the parent's thread ends, and knows nothing of a grandparent.
"""

import fcntl
import os
import signal
import socket
import uuid
from contextlib import suppress
from functools import cache

_VARIABLE = "THINKSERVE_LIFELINE"


@cache
def offer() -> socket.socket:
    """Make this process the owner of those that it starts from now on."""
    name = os.environ[_VARIABLE] = f"thinkserve-{uuid.uuid4().hex}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{name}")
    listener.listen(socket.SOMAXCONN)
    os.register_at_fork(after_in_child=listener.close)  # A fork's copy would keep it open.
    return listener


def die_with_owner() -> None:
    """Tie this process to its owner, with the programs that it starts, such as compilers."""
    if not (name := os.environ.get(_VARIABLE)):
        return
    with suppress(PermissionError):  # A session's leader has its own group already.
        os.setpgid(0, 0)
    line = socket.socket(socket.AF_UNIX)
    try:
        line.connect(f"\0{name}")
        fcntl.fcntl(line, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(line, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(line, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        line.recv(1)
    except BlockingIOError:
        line.detach()  # It stays open for as long as this process lives.
        return
    except ConnectionError:
        pass
    os.kill(os.getpid(), signal.SIGKILL)  # The owner died before the line was tied.
