"""Imports torch and vLLM's other large dependencies once, and forks for each `fork_client.py`.

A server's start is otherwise six or more of these imports. Ray, vLLM and our own code are not
preloaded: each fork imports them in its own order, with its own environment. Forks do share a hash
seed, and none is the child of the process that asked for it. The test of `bench overhead`
starts a server of ordinary processes.
"""

import ctypes
import fcntl
import gc
import importlib
import inspect
import os
import pickle
import runpy
import select
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import setproctitle

PRELOADED = """
    torch torch._dynamo torch._inductor.lowering torch._inductor.pattern_matcher
    torch._inductor.compile_fx torch.distributed.tensor torch.distributed._symmetric_memory
    torchvision triton transformers.modeling_utils transformers.processing_utils
    transformers.models.auto.image_processing_auto transformers.models.auto.modeling_auto
    transformers.models.auto.processing_auto transformers.models.auto.tokenization_auto
    xgrammar ml_dtypes openai openai.types.responses fastapi aiohttp networkx
    torchaudio cv2 requests opentelemetry.sdk.trace scipy.signal b12x._lib.intrinsics
    torch.utils.cpp_extension
""".split()  # noqa: SIM905

# vLLM and `cpu_platform` set these before the libraries that read them are loaded.
_VARIABLES = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "GOMP_SPINCOUNT": "3000",
}
_PR_SET_THP_DISABLE = 41
_MAX_FDS = 250
_POLL_S = 0.02


def serve(listener, folder):
    """Returns only in a fork, with its client's connection."""
    clients = {}
    while clients or _is_wanted(folder):
        readable, _, _ = select.select([listener, *clients.values()], [], [], _POLL_S)
        for pid, connection in list(clients.items()):
            if connection in readable:  # The client was killed.
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with suppress(OSError), clients.pop(pid):
                    connection.sendall(pickle.dumps(os.waitstatus_to_exitcode(status)))
        if listener in readable:
            connection, _ = listener.accept()
            with suppress(OSError, EOFError):
                _, fds, _, _ = socket.recv_fds(connection, 1, _MAX_FDS)
                program = pickle.load(connection.makefile("rb"))
                if not (pid := os.fork()):
                    os.setsid()
                    connection.sendall(pickle.dumps(os.getpid()))
                    for each in (listener, connection, *clients.values()):
                        each.close()
                    return fds, program
                clients[pid] = connection
                for fd in fds:
                    os.close(fd)
    os._exit(0)


def _is_wanted(folder):
    with suppress(OSError):
        return Path("/proc", (folder / "owner.pid").read_text()).exists()
    return False


def _parents_of_placeholder(process):
    """A fork's own parent is this server, but the builder looks for a `serve run` above it."""
    lines = Path(os.environ["THINKSERVE_TEST_FORKS"], "forks").read_text().splitlines()
    placeholders = {int(fork): int(placeholder) for placeholder, _, fork in map(str.split, lines)}
    chain = []
    while process is not None:
        chain.append(psutil.Process(placeholders.get(process.pid, process.pid)))
        process = chain[-1].parent()
    return chain[1:]


def become(fds, words, environment, cwd, path, fd_numbers):
    """Take over what the client inherited, and run its program as the interpreter would."""
    out_of_the_way = [fcntl.fcntl(fd, fcntl.F_DUPFD, 1 + max(fds + fd_numbers)) for fd in fds]
    for fd in fds:
        os.close(fd)
    for fd, number in zip(out_of_the_way, fd_numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    # The library finds room for titles only while the environment is unchanged. Ray has its own.
    if "default_worker.py" not in words[0]:
        setproctitle.setproctitle(f"fork: {' '.join(words)}")
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # It has cached this server's TMPDIR.
    os.chdir(cwd)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    # Ray blocks SIGINT in its workers, and one of them may have started this server.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    psutil.Process.parents = _parents_of_placeholder
    if "OFF_MACHINE_LOG" in environment:
        importlib.import_module("stay_offline")
    for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
        # The server's streams were opened on a file, and would try to seek in a pipe.
        fresh = open(stream.fileno(), "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, fresh)
        setattr(sys, f"__{name}__", fresh)
    if threads := environment.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))

    while words[0] in ("-B", "-u"):
        words = words[1:]
    if words[0] == "-c":
        sys.path[:], sys.argv = ["", *path], ["-c", *words[2:]]
        del sys.modules["__main__"].__file__
        exec(words[1], {"__name__": "__main__"})
    elif words[0] == "-m":
        sys.path[:], sys.argv = [cwd, *path], words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[:], sys.argv = [os.path.dirname(words[0]), *path], words
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    os.chdir("/")
    os.environ.update(_VARIABLES)
    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    inspect.getmodule(sys._getframe(), "")  # Fills a cache for which pydantic would take 0.4 s.
    gc.freeze()  # Or each fork's collector would copy every page.
    gc.enable()
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)  # So would its move to huge pages.
    listener = socket.socket(fileno=int(sys.argv[1]))
    fds, program = serve(listener, Path(os.environ["THINKSERVE_TEST_FORKS"]))
    become(fds, *program)
