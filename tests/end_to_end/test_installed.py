"""The package works when installed away from the checkout, in each way that users install it."""

import re
import signal
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml

from tests.support.actors import groups_serving, node_of, processes_titled, rank_actor
from tests.support.data import give_up
from tests.support.models import tiny_dense, tiny_moe
from tests.support.server import (
    BIN,
    START_TIMEOUT_S,
    TEST_HOOKS,
    free_port,
    running,
    server_environment,
    wait_until,
)
from tests.support.shutdown import assert_draining, send_signal
from tests.support.streams import Stream, complete

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]


def install(requirement, folder):
    """A new environment with thinkserve alone. Its 10 GB of dependencies are borrowed from ours."""
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv" / "bin" / "python"
    pip = [BIN / "uv", "pip", "install", "--quiet", "--python", python]
    subprocess.run([*pip, "--no-deps", requirement], check=True)
    (packages,) = (folder / "venv").glob("lib/*/site-packages")
    # A path in a .pth file is not searched for more of them, so the checkout stays unseen.
    ours = Path(sysconfig.get_path("purelib"))
    hooks = [file.read_text() for file in ours.glob("*.pth") if "thinkserve" not in file.name]
    (packages / "dependencies.pth").write_text("\n".join([str(ours), *hooks]))

    find = [python, "-c", "import deployments; print(deployments.__file__)"]
    found = subprocess.check_output(find, cwd=folder, env=away_from_the_checkout(folder), text=True)
    assert Path(found).is_relative_to(packages)
    return python


def away_from_the_checkout(folder):
    return server_environment(folder) | {"PYTHONPATH": TEST_HOOKS}


@pytest.mark.wide
def test_a_wheel_serves_replicas_of_a_dense_model_behind_an_api_key(tmp_path):
    subprocess.run(
        [BIN / "uv", "build", "--quiet", "--wheel", "-o", tmp_path, CHECKOUT], check=True
    )
    python = install(*tmp_path.glob("*.whl"), tmp_path)
    port, key = free_port(), "a-key-for-clients"
    command = [python.parent / "thinkserve", "serve", tiny_dense(), "-dp", "2", "--port", port]
    command += ["--api-key", key, "--scheduler-max-num-seqs", "3", "--gateway-replicas", "2"]
    command += ["--gateway-ingress", "proxy"]

    environment = away_from_the_checkout(tmp_path)
    with running(command, port, tmp_path, environment=environment, cwd=tmp_path) as server:
        assert server.http.post("/tokenize", json={"prompt": "a"}).status_code == 401
        server.http.headers["Authorization"] = f"Bearer {key}"
        assert len(complete(server, "Hello", 8)["token_ids"]) == 8
        assert server.http.get("/admin/scheduler").status_code == 401

        wait_until(lambda: server.metric("thinkserve_engine_up") == 2)
        rows = server.admin.get_scheduler()["replicas"]
        assert [(row["rank"], row["config"]["max_num_seqs"]) for row in rows] == [(0, 3)] * 2
        assert key not in server.log

        wait_until(lambda: server.log.count("thinkserve is ready") == 2)
        wait_until(lambda: "is ready at" in server.log)
        for _ in range(9):
            complete(server, "Hello", 1)
        # Whichever Gateway served a request, and whichever answers the scrape.
        wait_until(lambda: server.metric("vllm:request_success_total") == 10)
        assert {server.metric("vllm:request_success_total") for _ in range(8)} == {10}

        assert len(processes_titled(server, "EngineCore")) == 2
        stream = Stream(server, "Hello", 500, hold_at=1)
        wait_until(lambda: stream.token_ids)
        send_signal(server, signal.SIGTERM)
        assert_draining(server)
        assert stream.is_alive()
        assert len(stream.result()) == 500
        wait_until(lambda: not server.processes())


def test_a_git_url_serves_on_two_nodes_and_adds_a_whole_group_under_a_queue(tmp_path):
    if not (CHECKOUT / ".git").exists():
        give_up("This is not a git checkout.")
    python = install(f"git+file://{CHECKOUT}", tmp_path)
    port = free_port()
    args = {
        "model": tiny_moe(),
        "device": "cpu",
        "engine": {"data_parallel_size": 2, "enable_expert_parallel": True},
        "scheduler": {"max_num_seqs": 1},
        "cluster": {"max_groups": 2, "queue_depth": 1, "upscale_delay_s": 0},
    }
    engine = {"name": "Engine", "ray_actor_options": {"num_cpus": 0.05, "resources": {"rank": 1}}}
    application = {"import_path": "deployments:app", "args": args, "deployments": [engine]}
    config = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}
    config["proxy_location"] = "HeadOnly"  # Both nodes have the one address.
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    script = CHECKOUT / "tests" / "support" / "two_nodes.py"
    environment = away_from_the_checkout(tmp_path)
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "t"}

    command = [python, script, "config.yaml"]
    with running(command, port, tmp_path, environment=environment, cwd=tmp_path) as server:
        expected = complete(server, "Hello", 8)["token_ids"]
        assert len(groups_serving(server)) == 1

        queue = [Stream(server, "queue", 4000, hold_at=1) for _ in range(8)]
        wait_until(lambda: re.search(r"Upscaling .*'Engine'.* from 2 to 4", server.log))
        for stream in queue:
            stream.hang_up()
        wait_until(lambda: len(groups_serving(server)) == 2, START_TIMEOUT_S)

        def nodes_of(group):
            return {node_of(server, rank_actor(server, group, rank)) for rank in (0, 1)}

        (straddling,) = (group for group in groups_serving(server) if len(nodes_of(group)) == 2)
        assert [complete(server, "Hello", 8)["token_ids"] for _ in range(4)] == [expected] * 4
        assert server.metric("vllm:request_success_total", group=straddling) == 2
