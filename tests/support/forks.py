"""The tests' side of `startup/fork_server.py`."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import psutil

from tests.support.startup.fork_client import VARIABLE

STARTUP = Path(__file__).parent / "startup"


def speed_up_new_processes():
    """For every process that this one starts from now on. Not on GPUs: CUDA does not fork."""
    paths = [str(STARTUP), os.getenv("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if VARIABLE not in os.environ and not Path("/dev/nvidiactl").exists():
        folder = os.environ[VARIABLE] = tempfile.mkdtemp(prefix="forks-", dir="/tmp")
        Path(folder, "owner.pid").write_text(str(os.getpid()))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)


def _register():
    """For each fork: its placeholder, that one's session, and the fork, which leads a session."""
    register = Path(os.environ.get(VARIABLE) or os.devnull, "forks")
    lines = register.read_text().splitlines() if register.exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def sessions_under(leader):
    """The session that `leader` leads, and those of the forks that stand for its processes."""
    sessions = {leader}
    for _, session, fork in _register():
        if session in sessions:
            sessions.add(fork)
    return sessions


def children(process):
    """As `process.children()`, with each fork in the place of its placeholder."""
    forks = {placeholder: fork for placeholder, _, fork in _register()}
    return [psutil.Process(forks.get(child.pid, child.pid)) for child in process.children()]


def descendants(process):
    return [each for child in children(process) for each in (child, *descendants(child))]
