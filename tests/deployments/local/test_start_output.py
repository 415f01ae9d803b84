"""What a start prints. tests/end_to_end has it on live servers."""

import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from deployments.gateway.ingress import Greeting
from deployments.local import direct
from deployments.local.ready_message import dashboard_line, ready_message, url_of
from deployments.local.start_log import StartLog
from deployments.tracebacks import cause_in
from tests.support.server import wait_until

ENGINE = "\x1b[36m(ServeReplica:default:Engine pid=7)\x1b[0m (EngineCore_DP0 pid=8) "


def test_the_phase_only_moves_forward_and_takes_its_progress_from_the_bar():
    log, seen = StartLog(), []
    for line in (
        "INFO 2026-01-01 10:00:00,1 default_Engine ab -- Rank 0 is loading m (0 s).",
        "Loading safetensors checkpoint shards:  40% Completed | 65/163 [01:00<01:30,  1.1it/s]",
        "INFO 2026-01-01 10:00:15,1 default_Engine cd -- Rank 1 is loading m (15 s).",
        "INFO 01-01 10:03:00 [model_runner.py:1] Model loading took 40.1 GiB",
        "Capturing CUDA graphs (FULL):  50%|#####     | 17/34 [00:02<00:02,  8.0it/s]",
    ):
        assert log.read(ENGINE + line) is None
        seen.append((log.phase, log.progress))
    assert seen == [
        ("Starting the engines", ""),
        ("Loading the weights", "65/163"),
        ("Loading the weights", "65/163"),
        ("Compiling and warming up", ""),
        ("Capturing CUDA graphs", "17/34"),
    ]


def test_a_warning_is_shown_once_for_all_ranks_and_an_ordinary_one_never():
    log = StartLog()
    lines = [
        f"{ENGINE}WARNING 01-01 10:00:0{rank} [checks.py:81] Rank {rank}: raise the budget.{tail}"
        for rank, tail in ((0, ""), (1, "\x1b[32m [repeated 7x across cluster]\x1b[0m"))
    ]
    lines.append("WARNING 01-01 10:00:00 [vllm.py:1] Inductor compilation was disabled by user")
    assert list(map(log.read, lines)) == ["Warning: Rank 0: raise the budget.", None, None]


def test_rays_own_warnings_are_shown():
    line = "2026-01-01 10:00:00,1\tWARNING services.py:2 -- WARNING: /dev/shm is too small."
    assert StartLog().read(line) == "Warning: /dev/shm is too small."


@pytest.mark.parametrize(
    ("ending", "is_writable", "last_line"),
    [
        ("assert False", True, "thinkserve cannot start. AssertionError"),
        ("raise SystemExit('in no known form')", True, "in no known form"),
        ("raise OSError('why')", False, "OSError: why"),
    ],
)
def test_a_start_that_ends_early_says_why(tmp_path, ending, is_writable, last_line):
    program = f"from deployments.local.start import Start; Start(); {ending}"
    state = tmp_path if is_writable else os.devnull
    environment = os.environ | {"THINKSERVE_VERBOSE": "", "XDG_STATE_HOME": str(state)}
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert ended.returncode
    assert ended.stderr.decode().strip().endswith(last_line)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_before_ray_starts_ends_it_all_with_a_plain_line(tmp_path, number):
    program = (
        "import os, subprocess; from deployments.local.start import Start; "
        "out = os.dup(1); Start(); print('OSError: passing'); "
        "child = subprocess.Popen(['sleep', '600']); os.write(out, b'%d\\n' % child.pid); "
        # This polls: Python would not see a signal that came just before a blocking wait.
        "child.wait(600)"
    )
    environment = os.environ | {"THINKSERVE_VERBOSE": "", "XDG_STATE_HOME": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], env=environment, **pipes) as start:
        child = psutil.Process(int(start.stdout.readline()))
        start.send_signal(number)
        shown = start.stderr.read().splitlines()
    assert (start.returncode, shown[1:]) == (0, ["Shutting down.", "thinkserve has stopped."])
    wait_until(lambda: has_ended(child))


def test_ray_init_leaves_our_handler_of_sigterm_in_place():
    program = (
        "import ray, signal; from deployments.local.start import Start; Start(verbose=True)\n"
        "ours = signal.getsignal(signal.SIGTERM)\n"
        "try: ray.init(no_such_option=1)\n"  # It is refused just after Ray sets its handler.
        "except RuntimeError: print(signal.getsignal(signal.SIGTERM) == ours)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).split()[-1] == b"True"


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("last_lines", "cause"),
    [
        ("deployments.replica.WrongSetting: Too long.\nLower it.", "Too long.\nLower it."),
        ("AssertionError", "AssertionError"),
        ("torch.OutOfMemoryError: CUDA out of memory.", "OutOfMemoryError: CUDA out of memory."),
    ],
)
def test_the_cause_is_the_last_exception_of_serves_message(last_lines, cause):
    message = "Failed 3 times. Error:\nValueError: first\n\nTraceback (most recent call last):\n"
    assert cause_in(f"{message}  raise X\n{last_lines}") == cause
    assert cause_in("The deployment is healthy.") == ""


@pytest.mark.parametrize(
    ("setting", "owns_serve", "words", "reason"),
    [
        ("auto", True, "thinkserve serve --port 1", ""),
        ("proxy", True, "thinkserve serve", "gateway.ingress"),
        ("auto", False, "serve run --runtime-env-json={} deployments:app", "--runtime-env-json."),
        ("auto", False, "my_program.py", "starts Serve itself"),
    ],
)
def test_the_reason_for_a_proxy_names_what_the_user_did(setting, owns_serve, words, reason):
    found = direct.why_proxy(setting, owns_serve, words.split())
    assert reason in found
    assert bool(found) == bool(reason)


def test_the_command_to_try_fits_the_server():
    url = url_of("::", 8001, "/my llm")
    message = ready_message(Greeting("m", "Direct.", True, False), url, "Dashboard.", 61)
    words = shlex.split(message[message.index("curl") :].replace("\\\n", ""))
    assert words[1] == "http://[::1]:8001/my llm/v1/completions"
    assert "Authorization: Bearer $VLLM_API_KEY" in words
    assert "Direct.\nDashboard.\n" in message


def test_the_dashboard_line_gives_a_command_that_prints_the_token_and_never_the_token(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "the-token")
    line = dashboard_line("127.0.0.1:8265", needs_token=True)
    assert "the-token" not in line
    command = shlex.split(line.partition("prints: ")[2])
    assert subprocess.run(command, capture_output=True, text=True).stdout == "the-token"
    assert "token" not in dashboard_line("127.0.0.1:8265", needs_token=False)
    assert dashboard_line(None, needs_token=True) == ""
