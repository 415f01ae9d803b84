"""Gateways come and go on the one port of a start with no proxy."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import yaml

from tests.support.actors import is_gone, processes_titled, replica_process
from tests.support.models import tiny_dense
from tests.support.server import (
    SERVE_RUN,
    START_TIMEOUT_S,
    free_port,
    running,
    server_environment,
    wait_until,
)
from tests.support.streams import complete

pytestmark = pytest.mark.slow

SCALING = (
    "gateway.max_replicas=2",
    "gateway.streams_per_replica=2",
    "cluster.upscale_delay_s=0",
    "cluster.downscale_delay_s=0",
)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    port = free_port()
    command = [*SERVE_RUN, "deployments:app", f"model={tiny_dense()}", f"engine.port={port}"]
    with running([*command, *SCALING], port, tmp_path_factory.mktemp("gateways")) as server:
        wait_until(lambda: "is ready at" in server.log)
        yield server


def test_a_killed_gateway_comes_back_on_the_same_port(started):
    gateway = replica_process(started, "Gateway")
    gateway.kill()
    wait_until(lambda: is_gone(gateway))
    wait_until(started.is_healthy, START_TIMEOUT_S)
    assert len(complete(started, "again", 8)["token_ids"]) == 8


def test_load_adds_a_gateway_and_its_end_removes_it(started):
    def gateways():
        return len(processes_titled(started, "default:Gateway"))

    def keep_busy():
        while not done.is_set():
            assert len(complete(started, "busy", 200)["token_ids"]) == 200

    done, before = Event(), started.log.count("thinkserve is ready")
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_busy) for _ in range(5)]
        try:
            wait_until(lambda: started.log.count("thinkserve is ready") > before, START_TIMEOUT_S)
            assert gateways() == 2
        finally:
            done.set()
    for client in clients:
        client.result()

    wait_until(lambda: gateways() == 1, START_TIMEOUT_S)
    assert len(complete(started, "quiet", 8)["token_ids"]) == 8


def test_a_redeploy_hands_the_port_to_the_new_gateway(started):
    old = replica_process(started, "Gateway")
    args = {"model": tiny_dense(), "engine": {"max_model_len": 256}}
    config = started.folder / "config.yaml"
    applications = [{"import_path": "deployments:app", "args": args}]
    config.write_text(yaml.safe_dump({"applications": applications}))

    started.deploy(config, server_environment(started.folder))
    wait_until(lambda: is_gone(old), START_TIMEOUT_S)
    wait_until(started.is_healthy)
    assert started.http.get("/v1/models").json()["data"][0]["max_model_len"] == 256
    assert len(complete(started, "new", 8)["token_ids"]) == 8
