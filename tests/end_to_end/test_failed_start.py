"""A first start that fails in the engine core, after every check of the builder has passed."""

import pytest

from tests.rehearsal.models import R1_1_5B
from tests.rehearsal.settings import Rehearsal
from tests.support import failing_starts
from tests.support.server import BIN, free_port, running, server_environment, wait_until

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
