"""A live server on pretended GPUs, for a test."""

import json
from contextlib import contextmanager
from dataclasses import replace

from tests.support.server import BIN, free_port, running, server_environment


@contextmanager
def rehearsing(rehearsal, command, port, folder, **variables):
    """As `running`, on the GPUs of `rehearsal`."""
    environment = replace(rehearsal, reports=str(folder)).environment(server_environment(folder))
    with running(command, port, folder, environment=environment | variables) as server:
        yield server


def serving(rehearsal, words, folder):
    """`thinkserve serve WORDS`, on the GPUs of `rehearsal`."""
    port = free_port()
    command = [BIN / "thinkserve", "serve", *words, "--port", port]
    return rehearsing(rehearsal, command, port, folder)


def workers_of(server):
    """What each worker reported as it started, in the order of nodes and GPUs."""
    reports = [json.loads(path.read_text()) for path in server.folder.glob("worker-*.json")]
    return sorted(reports, key=lambda report: (report["node"], report["gpu"]))
