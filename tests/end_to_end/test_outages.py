"""A cluster whose model hub or GCS fails. Its processes are ordinary ones, and not forks."""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml
from huggingface_hub import snapshot_download

from tests.support import forks
from tests.support.actors import is_gone, processes_titled, replica_process
from tests.support.hub import COMMIT, HANG_UP, MODEL, serving_hub
from tests.support.models import tiny_dense
from tests.support.server import free_port, running, server_environment, wait_until

SCRIPT = Path(forks.__file__).with_name("head_and_worker.py")


@pytest.fixture
def hub():
    with serving_hub(tiny_dense()) as hub:
        yield hub


@contextmanager
def cluster(hub, folder, engine=None, **variables):
    port, config = free_port(), folder / "config.yaml"
    args = {"model": MODEL, "device": "cpu", "engine": engine or {}}
    applications = [{"import_path": "deployments:app", "args": args}]
    http = {"host": "127.0.0.1", "port": port}
    whole = {"proxy_location": "HeadOnly", "http_options": http, "applications": applications}
    config.write_text(yaml.safe_dump(whole))
    variables |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(folder / "head"), forks.VARIABLE: ""}
    environment = server_environment(folder) | variables | {"HF_HUB_OFFLINE": "0"}
    command = [sys.executable, SCRIPT, config, folder / "volume"]
    with running(command, port, folder, environment=environment) as server:
        yield server


def tokens_of_a_reply(server):
    body = {"model": MODEL, "prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
    return server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"]


def hang_the_engine(server):
    """Its actor, and the processes of vLLM under that, which run no Python from now on."""
    actor, of_vllm = replica_process(server, "Engine"), processes_titled(server, "VLLM::")
    assert of_vllm
    for process in of_vllm:
        process.suspend()
    return actor, of_vllm


@pytest.mark.slow
def test_it_starts_from_the_workers_cache_and_leaves_no_core_when_ray_is_lost(hub, tmp_path):
    snapshot_download(MODEL, endpoint=hub.url, cache_dir=tmp_path / "volume")
    hub.fault = lambda _: HANG_UP
    with cluster(hub, tmp_path) as server:
        assert tokens_of_a_reply(server) == 4
        assert server.metric("vllm:prompt_tokens_total", model_name=MODEL) > 0

        (gcs,) = (each for each in server.processes() if each.name() == "gcs_server")
        gcs.kill()
        wait_until(lambda: "GCS does not answer" in server.http.get("/health").text, 30)
        assert not server.is_healthy()
        assert tokens_of_a_reply(server) == 4

        actor, of_vllm = hang_the_engine(server)
        actor.parent().kill()  # The raylet.
        wait_until(lambda: all(map(is_gone, [actor, *of_vllm])), 30)


@pytest.mark.wide
def test_it_waits_out_the_hub_and_stays_healthy_without_a_gcs_that_can_return(hub, tmp_path):
    def fault(path):
        """The builder needs more tries than a command has, and the weights' first ones fail."""
        tries = {"main/config.json": 6, f"{COMMIT}/model.safetensors": 8}
        has_failed_enough = (n for end, n in tries.items() if path.endswith(end))
        return 503 if hub.asked.count(path) <= next(has_failed_enough, 0) else None

    hub.fault = fault
    storage = {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": str(tmp_path / "gcs")}
    with cluster(hub, tmp_path, {"tensor_parallel_size": 2}, **storage) as server:
        assert "failed to start" not in server.log
        (gcs,) = (each for each in server.processes() if each.name() == "gcs_server")
        gcs.kill()
        with pytest.raises(AssertionError, match="Gave up"):
            wait_until(lambda: not server.is_healthy(), 20)
        assert tokens_of_a_reply(server) == 4

        actor, of_vllm = hang_the_engine(server)
        assert len(of_vllm) == 3  # The core and two workers.
        actor.kill()
        wait_until(lambda: all(map(is_gone, of_vllm)), 30)
