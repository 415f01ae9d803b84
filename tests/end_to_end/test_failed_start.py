"""A first start that fails in the engine core, after every check of the builder has passed."""

import subprocess

import pytest

from tests.rehearsal.models import R1_1_5B
from tests.rehearsal.settings import Rehearsal
from tests.support import failing_starts
from tests.support.server import (
    BIN,
    SERVE_RUN,
    START_TIMEOUT_S,
    free_port,
    running,
    server_environment,
    wait_until,
)

pytestmark = pytest.mark.slow


def test_a_passing_fault_is_tried_again_and_a_wrong_setting_is_not(tmp_path):
    port, to_come = free_port(), tmp_path / "failing-starts"
    to_come.write_text("OSError ValueError OSError")
    command = [BIN / "thinkserve", "serve", R1_1_5B, "--port", port]
    command += ["--worker-extension-cls", failing_starts.EXTENSION]
    environment = Rehearsal().environment(server_environment(tmp_path))
    environment[failing_starts.VARIABLE] = str(to_come)
    del environment["THINKSERVE_VERBOSE"]

    def has_given_up(server):
        return "thinkserve cannot start" in server.log

    with running(command, port, tmp_path, environment=environment, ready=has_given_up) as server:
        wait_until(lambda: not server.processes())
    assert to_come.read_text() == "OSError"
    last_line = server.log.splitlines()[-1]
    assert last_line.endswith("The engine core did not start. ValueError: injected fault")
    assert "is tried again. RuntimeError: The engine core did not start. OSError" in server.log
    assert "Traceback" not in server.log


@pytest.mark.wide
def test_the_other_models_are_served_when_one_fails_to_start(tmp_path):
    port, to_come = free_port(), tmp_path / "failing-starts"
    to_come.write_text("ValueError")
    command = [*SERVE_RUN, "deployments:app", f"engine.port={port}", f"model={R1_1_5B}"]
    command += ["models.good.groups=1"]
    command += [f"models.bad.engine.worker_extension_cls={failing_starts.EXTENSION}"]
    environment = Rehearsal(gpus=2).environment(server_environment(tmp_path))
    environment[failing_starts.VARIABLE] = str(to_come)
    del environment["THINKSERVE_VERBOSE"]

    def has_greeted(server):
        return "The details of what failed" in server.log

    with running(command, port, tmp_path, environment=environment, ready=has_greeted) as server:
        curl = server.log[server.log.index("  curl ") :].partition("\n\n")[0]
        # Only after its last try does Serve give up, which would end a plain `serve run`.
        wait_until(lambda: "-- bad failed to start." in server.log, START_TIMEOUT_S)
        reply = subprocess.run(["sh", "-c", curl], capture_output=True, text=True, check=True)
        assert '"model":"good"' in reply.stdout.replace(" ", "")
        server.interrupt()
        wait_until(lambda: not server.processes())
    assert "bad   failed. The engine core did not start. ValueError: injected fault" in server.log
    assert "good  ready" in server.log
    assert server.log.endswith("thinkserve has stopped.\n")
    assert "Traceback" not in server.log.partition(" is ready at ")[0]
