"""Has `fork_server.py` run this process's program, in a fork that has imported torch already.

This process stays behind as a placeholder for its parent. It passes signals on and ends as the
fork does, and the fork is killed if it is.
"""

import fcntl
import hashlib
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress

VARIABLE = "THINKSERVE_TEST_FORKS"
"""A folder for the fork servers' sockets. When it is empty or unset, nothing is forked."""

_HEAVY_COMMAND = re.compile(
    r"default_worker\.py |--multiprocessing-fork$|^-m vllm\."
    r"|^\S*/(vllm|serve run|thinkserve (serve|bench overlap))\b"
)
# Each set of these needs its own server, as they are read only once. The first stands for the
# rehearsal's driver on LD_LIBRARY_PATH, a variable to which OpenCV adds at every import.
_READ_AT_IMPORT = ("PRETEND_GPU_NAME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT")
_NOT_FOR_THE_SERVER = ("OFF_MACHINE_LOG", "OMP_NUM_THREADS", "LD_PRELOAD")
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGQUIT)


def run_in_a_fork_if_heavy():
    if not _HEAVY_COMMAND.search(" ".join(sys.orig_argv[1:])):
        return
    inherited = [fd for fd in map(int, os.listdir("/proc/self/fd")) if _is_inherited(fd)]
    program = sys.orig_argv[1:], dict(os.environ), os.getcwd(), sys.path, inherited
    connection = _connect()
    socket.send_fds(connection, [b"."], inherited)
    connection.sendall(pickle.dumps(program))
    replies = connection.makefile("rb")
    fork = pickle.load(replies)
    with open(os.path.join(os.environ[VARIABLE], "forks"), "a") as register:
        register.write(f"{os.getpid()} {os.getsid(0)} {fork}\n")
    for number in _PASSED_ON:
        signal.signal(number, lambda number, _: _send_signal(fork, number))
    os.closerange(3, connection.fileno())  # Whoever waits for a pipe to close waits for the fork.
    try:
        code = pickle.load(replies)
    except (EOFError, ConnectionError):
        code = -signal.SIGKILL
    if code < 0:
        with suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def _is_inherited(fd):
    with suppress(OSError):
        return os.get_inheritable(fd)
    return False


def _send_signal(pid, number):
    send = os.killpg if number == signal.SIGINT else os.kill  # As a terminal does.
    with suppress(ProcessLookupError):
        send(pid, number)


def _connect():
    driver, *values = map(os.environ.get, _READ_AT_IMPORT)
    name = hashlib.sha256(repr((sys.prefix, bool(driver), values)).encode()).hexdigest()[:12]
    path = os.path.join(os.environ[VARIABLE], name)
    connection = socket.socket(socket.AF_UNIX)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if connection.connect_ex(path):
            _start_server(path)
            connection.connect(path)
    return connection


def _start_server(path):
    with suppress(FileNotFoundError):
        os.unlink(path)
    with socket.socket(socket.AF_UNIX) as listener, open(f"{path}.log", "w") as log:
        listener.bind(path)
        listener.listen()
        script = os.path.join(os.path.dirname(__file__), "fork_server.py")
        # The shell makes the server nobody's child, so that it outlives this client.
        command = ["sh", "-c", '"$@" &', "sh", sys.executable, script, str(listener.fileno())]
        environment = {k: v for k, v in os.environ.items() if k not in _NOT_FOR_THE_SERVER}
        streams = {"env": environment, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        subprocess.run(command, pass_fds=[listener.fileno()], start_new_session=True, **streams)
