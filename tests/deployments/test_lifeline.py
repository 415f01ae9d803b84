"""An owner, its core, the core's worker and that one's compiler, as real processes."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.actors import is_gone
from tests.support.server import wait_until

FAMILY = """
import ctypes, multiprocessing, os, subprocess, sys, threading

def spawn(target):
    multiprocessing.get_context("spawn").Process(target=target).start()

def hang():
    ctypes.PyDLL(None).pause()  # It keeps the GIL, so no Python runs here again.

def worker():
    print(os.getppid(), os.getpid(), subprocess.Popen(["sleep", "600"]).pid, flush=True)
    hang()

def core():
    spawn(worker)
    hang()

def owner():
    from deployments.patches import child_main
    child_main.use_for_spawned_processes()
    loading = threading.Thread(target=spawn, args=[core])  # As an Engine does.
    loading.start()
    loading.join()
    hang()
"""


@pytest.fixture
def family(tmp_path):
    (tmp_path / "family.py").write_text(FAMILY)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}  # Ordinary processes, and no forks.
    command = [sys.executable, "-c", "import family; family.owner()"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as owner:
        descendants = [psutil.Process(int(pid)) for pid in owner.stdout.readline().split()]
        yield owner, descendants
        for process in (owner, *descendants):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_descendants_that_hang_outlive_the_thread_that_started_them_but_not_their_owner(family):
    owner, descendants = family
    assert [is_gone(process) for process in descendants] == [False] * 3
    descendants[1].suspend()
    owner.kill()
    wait_until(lambda: all(map(is_gone, descendants)), 10)


def test_a_worker_whose_core_died_first_still_dies_with_the_owner(family):
    owner, (core, *rest) = family
    core.kill()
    wait_until(lambda: is_gone(core))
    assert not any(map(is_gone, rest))
    owner.kill()
    wait_until(lambda: all(map(is_gone, rest)), 10)


def test_a_process_whose_owner_died_while_it_was_starting_goes_no_further():
    late = "from deployments import lifeline; lifeline.offer().close(); lifeline.die_with_owner()"
    assert subprocess.run([sys.executable, "-c", late]).returncode == -9
