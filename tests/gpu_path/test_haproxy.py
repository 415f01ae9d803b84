"""The way in that `k8s/` ships, with its pods' variables: HAProxy, under token auth."""

import re
import subprocess
import sys

import httpx
import pytest
import yaml

from tests.k8s.manifests import Overlay
from tests.rehearsal.models import R1_1_5B
from tests.rehearsal.server import rehearsing, workers_of
from tests.rehearsal.settings import Rehearsal
from tests.support.actors import is_gone, processes_titled
from tests.support.server import BIN, START_TIMEOUT_S, Server, free_port, wait_until
from tests.support.streams import Stream, complete, traffic

pytestmark = pytest.mark.slow

ENDLESS = 100_000
AUTH = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a-token"}


@pytest.fixture(scope="module")
def overlay():
    return Overlay("one-gpu")


@pytest.fixture(scope="module")
def started(overlay, tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("haproxy")
    config = overlay.serve_config | {"http_options": {"host": "127.0.0.1", "port": port}}
    config["applications"][0]["args"] |= {
        "model": R1_1_5B,
        "engine": {},
        "gateway": {"max_replicas": 2, "streams_per_replica": 2},
        "cluster": {"upscale_delay_s": 0, "downscale_delay_s": 0},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    variables = {
        **overlay.workers.ray_variables,
        **AUTH,
        "THINKSERVE_ADMIN_KEY": "an-admin-key",
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(folder / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_METRICS_PORT": "0",  # The nodes cannot all have the same one.
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1",
        "RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S": "1",
    }
    command = [sys.executable, "-m", "tests.rehearsal.cluster", folder / "config.yaml"]
    with rehearsing(Rehearsal(speed=2), command, port, folder, **variables) as server:
        wait_until(lambda: "is ready to serve" in server.log and "Gateway" in config_of(server))
        yield server


def config_of(server):
    configs = (path.read_text() for path in server.folder.glob("*/haproxy.cfg"))
    return next((text for text in configs if f"bind {server.url.split('/')[-1]}" in text), "")


def keeps_streaming(streams, tokens=100):
    so_far = [len(stream.token_ids) + tokens for stream in streams]
    wait_until(lambda: all(len(s.token_ids) > n for s, n in zip(streams, so_far, strict=True)))


def raylet_of(server, node):
    raylets = processes_titled(server, "raylet/raylet")
    return next(each for each in raylets if each.environ()["PRETEND_NODE"] == node)


def drain(raylet):
    """What `ray start` asks for when its pod gets SIGTERM."""
    flags = dict(word.split("=", 1) for word in raylet.cmdline() if "=" in word)
    command = [BIN / "ray", "drain-node", "--address", flags["--gcs-address"]]
    command += ["--node-id", flags["--node_id"], "--deadline-remaining-seconds", "330"]
    command += ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "The pod stops."]
    subprocess.run(command, env=raylet.environ(), check=True)


def test_the_readiness_path_answers_and_requests_come_through_haproxy(started, overlay):
    probe = overlay.workers.container["readinessProbe"]["httpGet"]
    assert started.http.get(probe["path"]).status_code == 200
    assert "Requests come through Serve's HAProxy" in started.log
    question = {"messages": [{"role": "user", "content": "What is six times seven?"}]}
    reply = started.http.post("/v1/chat/completions", json=question).json()
    assert reply["choices"][0]["adaptive_compute"]["exit"] == "early"


def test_haproxy_has_no_open_statistics_page_and_spares_long_streams(started):
    config = config_of(started)
    binds = [line.split()[1] for line in config.splitlines() if line.strip().startswith("bind ")]
    assert [bind for bind in binds if not bind.startswith("unix@")] == [started.url.split("/")[-1]]
    assert "hard-stop-after 7200s" in config


def test_a_client_that_leaves_frees_its_slot(started):
    body = {"prompt": "a", "max_tokens": ENDLESS, "ignore_eos": True, "adaptive_compute": False}
    with traffic(started, 1, ENDLESS, adaptive_compute=False):
        wait_until(lambda: started.metric("vllm:num_requests_running") == 1)
        with pytest.raises(httpx.ReadTimeout):
            started.http.post("/v1/completions", json=body, timeout=1)
    wait_until(lambda: started.metric("vllm:num_requests_running") == 0)


def test_streams_outlive_the_coming_and_the_going_of_a_gateway(started):
    def gateways_in_haproxy():
        return config_of(started).count("Gateway")

    one = gateways_in_haproxy()
    with traffic(started, 3, ENDLESS, adaptive_compute=False) as on_the_first:
        wait_until(lambda: gateways_in_haproxy() > one, START_TIMEOUT_S)
        keeps_streaming(on_the_first)
        # HAProxy sends each to the Gateway with fewer, so whichever goes holds one of them.
        on_each = [Stream(started, str(n), ENDLESS, adaptive_compute=False) for n in range(2)]
        keeps_streaming(on_each)

    wait_until(lambda: gateways_in_haproxy() == one)
    keeps_streaming(on_each)
    assert len(processes_titled(started, ":Gateway")) == 2
    assert len(complete(started, "meanwhile", 8)["token_ids"]) == 8
    for stream in on_each:
        stream.hang_up()
    wait_until(lambda: len(processes_titled(started, ":Gateway")) == 1)


def test_a_pod_that_stops_fails_its_probe_finishes_its_streams_and_then_exits(started, overlay):
    (worker,) = workers_of(started)
    raylet = raylet_of(started, worker["node"])
    port = raylet.environ()["RAY_SERVE_WORKER_PROXY_HTTP_PORT"]
    pod = Server(f"http://127.0.0.1:{port}", started.folder)
    probe = overlay.workers.container["readinessProbe"]["httpGet"]["path"]

    def readiness():
        return httpx.get(pod.url + probe).status_code  # A kubelet keeps no connection.

    assert readiness() == 200
    streams = [Stream(way_in, "a", ENDLESS, adaptive_compute=False) for way_in in (pod, started)]
    keeps_streaming(streams)
    drain(raylet)
    wait_until(lambda: readiness() == 503)
    # Serve stops the pod's Engine once a replacement runs on the other pod.
    wait_until(lambda: re.search("Stopping .*Engine.* on draining", started.log), START_TIMEOUT_S)
    assert len(complete(started, "meanwhile", 8)["token_ids"]) == 8
    keeps_streaming(streams, tokens=500)
    assert not is_gone(raylet)

    for stream in streams:
        stream.hang_up()
    wait_until(lambda: is_gone(raylet))
    assert len(complete(started, "afterwards", 8)["token_ids"]) == 8
    assert started.metric("thinkserve_failovers_total") == 0
