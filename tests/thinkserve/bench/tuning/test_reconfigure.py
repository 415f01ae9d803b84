import json
import shlex
import socket
import sys

import pytest

from tests.support import forwarder
from tests.support.server import free_port
from thinkserve.bench.common.server_process import started
from thinkserve.bench.tuning import landing
from thinkserve.bench.tuning.reconfigure import main
from thinkserve.errors import UserError


def test_landing_times_real_changes_under_traffic_and_undoes_them(server, tmp_path, capsys):
    before = server.admin.get_scheduler()
    assert main(["landing", "--changes=5", "--streams=2", "--json", f"--output={tmp_path}"]) == 0

    result, after = json.loads(capsys.readouterr().out), server.admin.get_scheduler()
    assert (len(result["changes"]), result["ranks"]) == (5, 2)
    assert all(change["ms"] > 0 and change["steps"] >= 0 for change in result["changes"])
    assert after["version"] >= before["version"] + 5
    assert after["config"] == before["config"]


def test_the_bound_is_two_steps_plus_100_ms():
    changes = [{"ms": ms, "steps": 1} for ms in (10, 160, 161)]
    summary = landing.summarise(step_ms=30, changes=changes)
    assert (summary["bound_ms"], summary["within_bound"]) == (160, 2)


def test_restarts_starts_a_server_for_the_sweep_and_one_for_each_point(server, tmp_path, capsys):
    port, starts = free_port(), tmp_path / "starts"
    words = [sys.executable, forwarder.__file__, port, server.url.rpartition(":")[2], starts]
    command = shlex.join(map(str, words)) + " {max_num_seqs}"
    original = server.admin.get_scheduler()["config"]
    options = f"--url=127.0.0.1:{port} --num-prompts=2 --input-len=8 --output-len=2 --json".split()
    try:
        options += [f"--output={tmp_path}", "--command", command]
        assert main(["restarts", "max_num_seqs=2,3", *options]) == 0
    finally:
        server.admin.set_scheduler(original)

    result = json.loads(capsys.readouterr().out)
    assert starts.read_text().split() == ["3", "2", "3"]
    restarting = sum(point["start_s"] + point["stop_s"] for point in result["restarted"])
    live = sum(point["reconfigure_s"] + point["cache_reset_s"] for point in result["live"])
    assert result["ratio"] == pytest.approx(restarting / live)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_a_command_that_ignores_a_setting_is_refused(capsys):
    url = f"--url=127.0.0.1:{free_port()}"
    assert main(["restarts", "max_num_seqs=2", "--command", "true", url]) == 2
    assert "{max_num_seqs}" in capsys.readouterr().err


def test_a_server_that_dies_at_start_is_reported(tmp_path):
    start = started(["false"], f"http://127.0.0.1:{free_port()}", {}, tmp_path / "log", 60)
    with pytest.raises(UserError, match="exited with 1"), start:
        pass


def test_a_server_that_is_already_there_is_not_taken_for_a_quick_start(server, tmp_path):
    start = started(["true"], server.url, {}, tmp_path / "log", 60)
    with pytest.raises(UserError, match="already answers"), start:
        pass
