"""The way in that `k8s/` ships, with its pods' variables: HAProxy, under token auth."""

import httpx
import pytest
import yaml

from tests.k8s.manifests import Overlay
from tests.rehearsal.models import R1_1_5B
from tests.rehearsal.server import rehearsing
from tests.rehearsal.settings import Rehearsal
from tests.support.actors import processes_titled
from tests.support.server import SERVE_RUN, START_TIMEOUT_S, free_port, wait_until
from tests.support.streams import Stream, complete, traffic

pytestmark = pytest.mark.slow

ENDLESS = 100_000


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
    variables = overlay.workers.ray_variables | {
        "RAY_AUTH_MODE": "token",
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(folder / "haproxy.cfg"),
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1",
    }
    command = [*SERVE_RUN, folder / "config.yaml"]
    with rehearsing(Rehearsal(speed=2), command, port, folder, **variables) as server:
        wait_until(lambda: "is ready at" in server.log)
        yield server


def config_of(server):
    (path,) = server.folder.glob("*/haproxy.cfg")
    return path.read_text()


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

    def keeps_streaming(streams):
        so_far = [len(stream.token_ids) + 100 for stream in streams]
        wait_until(lambda: all(len(s.token_ids) > n for s, n in zip(streams, so_far, strict=True)))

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
