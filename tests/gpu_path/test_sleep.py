"""Scale to zero on pretended GPUs: a gang sleeps and wakes beside a dense model that streams."""

import re
import subprocess
import sys

import pytest
import yaml

from tests.rehearsal.models import QWEN3_MOE, R1_1_5B
from tests.rehearsal.settings import Rehearsal
from tests.support.actors import processes_titled, replica_process
from tests.support.failing_starts import EXTENSION, VARIABLE
from tests.support.server import SERVE_RUN, free_port, running, server_environment, wait_until
from tests.support.streams import Stream
from thinkserve.client.admin import AdminClient
from thinkserve.errors import UserError

ADMIN_KEY = "an-admin-key"
SLEEPS = {"groups": 0, "cluster": {"downscale_delay_s": 3}}
GANG = {"data_parallel_size": 2, "enable_expert_parallel": True}
MODELS = {
    "dense": {"model": R1_1_5B},
    "moe": {"model": QWEN3_MOE, "engine": GANG, "adaptive_compute": {"enabled": True}} | SLEEPS,
    "broken": {"model": R1_1_5B, "engine": {"worker_extension_cls": EXTENSION}} | SLEEPS,
}
QUESTION = {"messages": [{"role": "user", "content": "What is six times seven?"}]}
_WAIT_FOR_TWO_GPUS = """
import ray, sys, time
ray.init(sys.argv[1], log_to_driver=False)
while ray.available_resources().get("GPU") != 2:
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("sleep"), free_port()
    arguments = {"engine": {"max_model_len": 8192}, "models": MODELS}
    config = {
        "http_options": {"host": "127.0.0.1", "port": port},
        "applications": [{"import_path": "deployments:app", "args": arguments}],
    }
    (path := folder / "config.yaml").write_text(yaml.safe_dump(config))
    (faults := folder / "failing-starts").write_text("ValueError ValueError")
    command = [*SERVE_RUN, path]
    environment = Rehearsal(gpus=3, speed=20).environment(server_environment(folder))
    environment |= {"THINKSERVE_ADMIN_KEY": ADMIN_KEY, VARIABLE: str(faults)}

    def has_settled(server):
        return server.is_healthy() or "failed with exception" in server.log

    with running(command, port, folder, environment=environment, ready=has_settled) as server:
        assert "failed with exception" not in server.log, server.log[-4000:]
        wait_until(lambda: "is ready at" in server.log and state_of(server, "dense") == "ready")
        yield server


def state_of(server, name):
    return AdminClient(server.url, ADMIN_KEY).get("models")["models"][name]["state"]


def ask(server, name):
    return server.http.post("/v1/chat/completions", json=QUESTION | {"model": name})


def wait_for_sleep(server):
    """Ray then has the two GPUs free that the dense model leaves."""
    wait_until(lambda: state_of(server, "moe") == "asleep")
    (raylet,) = processes_titled(server, "raylet/raylet ")
    gcs = re.search(r"--gcs-address=(\S+)", " ".join(raylet.cmdline()))[1]
    command = [sys.executable, "-c", _WAIT_FOR_TWO_GPUS, gcs]
    subprocess.run(command, env=raylet.environ(), check=True, timeout=60)
    wait_until(lambda: not processes_titled(server, ":default:Engine-moe"))


@pytest.mark.slow
def test_a_gang_wakes_for_a_request_and_frees_its_gpus_while_another_model_streams(server):
    admin = AdminClient(server.url, ADMIN_KEY, "moe")
    assert state_of(server, "moe") == "asleep"
    assert not processes_titled(server, ":default:Engine-moe")
    with pytest.raises(UserError, match="`moe` has not run"):
        admin.get_scheduler()
    stream = Stream(server, "Hello", 60, hold_at=5, model="dense")

    assert ask(server, "moe").json()["choices"][0]["adaptive_compute"]["exit"] == "early"
    stream.advance()
    wait_for_sleep(server)

    assert len(stream.result()) == 60
    assert admin.set_scheduler({"max_num_seqs": 9})["replicas"] == []
    assert server.http.post("/tokenize", json={"model": "moe", "prompt": "Hi"}).is_success
    assert server.metric("thinkserve_model_state", model_name="moe", state="asleep") == 1
    assert not (server.folder / "off-machine.log").exists()


@pytest.mark.wide
def test_live_state_outlives_sleep_and_restarts(server):
    admin = AdminClient(server.url, ADMIN_KEY, "moe")
    server.http.post("/tokenize", json={"model": "moe", "prompt": "Hi"})  # So that it has run.
    wait_until(lambda: state_of(server, "moe") == "asleep")
    admin.set_adaptive({"audit_share": 1})

    for deployment in ("Controller", "Gateway"):
        replica_process(server, deployment).kill()
    wait_until(lambda: not server.is_healthy())
    wait_until(server.is_healthy)
    assert admin.get_adaptive()["config"]["audit_share"] == 1
    admin.set_scheduler({"max_num_seqs": 7})
    assert server.http.post("/tokenize", json={"model": "moe", "prompt": "Hi"}).is_success
    assert state_of(server, "moe") == "asleep"

    assert ask(server, "moe").is_success
    assert [row["config"]["max_num_seqs"] for row in admin.get_scheduler()["replicas"]] == [7, 7]
    wait_until(lambda: state_of(server, "moe") == "asleep")
    assert admin.get_adaptive()["audit"]["audited"] == 1


@pytest.mark.wide
def test_a_failed_wake_names_its_cause_and_is_tried_again(server):
    def starts():
        return server.log.count("Upscaling Deployment(name='Engine-broken'")

    assert "`broken` failed to start" in ask(server, "broken").text
    shown = AdminClient(server.url, ADMIN_KEY).get("models")["models"]
    assert "injected fault" in shown["broken"]["cause"]
    assert shown["dense"] == {"state": "ready", "cause": None}
    wait_until(lambda: ask(server, "broken").status_code == 503 and starts() == 2, period_s=1)
