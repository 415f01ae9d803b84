"""The life of a start with no proxy, in order: replicas and Serve's controller come and go."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import yaml

from tests.rehearsal.models import R1_1_5B
from tests.rehearsal.server import rehearsing
from tests.rehearsal.settings import Rehearsal
from tests.support import failing_starts
from tests.support.actors import engine_core, is_gone, processes_titled, replica_process
from tests.support.server import (
    SERVE_RUN,
    START_TIMEOUT_S,
    free_port,
    server_environment,
    wait_until,
)
from tests.support.shutdown import assert_draining, assert_stops_calmly, send_signal
from tests.support.streams import Stream, complete, traffic

pytestmark = pytest.mark.slow

ENDLESS = 30_000
SETTINGS = (
    f"model={R1_1_5B}",
    f"engine.worker_extension_cls={failing_starts.EXTENSION}",
    "gateway.max_replicas=2",
    "gateway.streams_per_replica=2",
    "cluster.upscale_delay_s=0",
    "cluster.downscale_delay_s=0",
)
RESPONSES = "/v1/responses"
DEPLOYMENTS = ("Gateway", "AdaptiveCompute", "Controller", "Engine")


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("gateways")
    command = [*SERVE_RUN, "deployments:app", f"engine.port={port}", *SETTINGS]
    variables = {failing_starts.VARIABLE: str(folder / "failing-starts")}
    variables["VLLM_ENABLE_RESPONSES_API_STORE"] = "1"
    with rehearsing(Rehearsal(speed=5), command, port, folder, **variables) as server:
        wait_until(lambda: "is ready at" in server.log)
        yield server


@pytest.fixture(scope="module")
def conversation():
    """The responses so far, which outlive the Gateways that made them."""
    return []


def responses_of(server):
    """A client whose each request takes a new connection, and so reaches any Gateway."""
    options = {"api_key": "none", "max_retries": 0, "default_headers": {"Connection": "close"}}
    return openai.OpenAI(base_url=f"{server.url}/v1", **options).responses


def take_a_turn(server, conversation):
    previous = {"previous_response_id": conversation[-1].id} if conversation else {}
    response = responses_of(server).create(input="Go on.", max_output_tokens=4, **previous)
    assert responses_of(server).retrieve(response.id) == response
    assert not conversation or response.usage.input_tokens > conversation[-1].usage.input_tokens
    conversation.append(response)


def assert_goes_on(server, conversation):
    assert [responses_of(server).retrieve(each.id) for each in conversation] == conversation
    take_a_turn(server, conversation)


def log_file_of(replica, deployment):
    paths = (Path(file.path) for file in replica.open_files())
    return next(path for path in paths if path.match(f"replica_default_{deployment}_*.log"))


def test_log_files_go_on_after_vllm_has_configured_logging(started):
    for deployment, line in (("Engine", "is ready."), ("Gateway", "thinkserve is ready")):
        assert line in log_file_of(replica_process(started, deployment), deployment).read_text()


def test_killing_serves_controller_goes_unnoticed(started):
    replicas = [replica_process(started, deployment) for deployment in DEPLOYMENTS]
    (controller,) = processes_titled(started, "ray::ServeController")
    logs = next(Path(f.path).parent for f in controller.open_files() if "/serve/" in f.path)

    def has_recovered():
        assert started.is_healthy()
        assert len(complete(started, "meanwhile", 8)["token_ids"]) == 8
        logged = "".join(log.read_text() for log in logs.glob("controller_*.log"))
        return logged.count("started successfully") == 2 * len(replicas)

    with traffic(started, 1, ENDLESS, hold_at=1) as (stream,):
        wait_until(lambda: stream.token_ids)
        controller.kill()
        wait_until(has_recovered)
        stream.advance()
    assert not any(map(is_gone, replicas))
    assert started.admin.get_scheduler()["replicas"]


def test_an_engine_whose_restart_fails_is_tried_again_and_found(started):
    (started.folder / "failing-starts").write_text("OSError")
    engine = replica_process(started, "Engine")
    engine_core(engine).kill()
    wait_until(lambda: is_gone(engine) and not started.is_healthy())
    wait_until(started.is_healthy, START_TIMEOUT_S)
    assert "The engine core did not start. OSError: injected fault" in started.log
    assert len(complete(started, "again", 8)["token_ids"]) == 8


def test_a_killed_gateway_comes_back_on_the_same_port(started):
    gateway = replica_process(started, "Gateway")
    gateway.kill()
    wait_until(lambda: is_gone(gateway))
    wait_until(started.is_healthy, START_TIMEOUT_S)
    assert len(complete(started, "again", 8)["token_ids"]) == 8


def test_load_adds_a_gateway_and_its_end_removes_it(started, conversation):
    def gateways():
        return len(processes_titled(started, "default:Gateway"))

    def each_has_stored_a_response():
        take_a_turn(started, conversation)
        samples = started.admin.metric("http_requests_total")
        return len({each["gateway"] for each, _ in samples if each["handler"] == RESPONSES}) == 2

    before = started.log.count("thinkserve is ready")
    with traffic(started, 5, ENDLESS, hold_at=1) as streams:
        wait_until(lambda: started.log.count("thinkserve is ready") > before, START_TIMEOUT_S)
        assert gateways() == 2
        wait_until(each_has_stored_a_response)
        assert all(stream.is_alive() for stream in streams)

    wait_until(lambda: gateways() == 1, START_TIMEOUT_S)
    assert len(complete(started, "quiet", 8)["token_ids"]) == 8
    assert_goes_on(started, conversation)


def test_a_redeploy_hands_the_port_to_the_new_gateway(started, conversation):
    old = replica_process(started, "Gateway")
    take_a_turn(started, conversation)
    args = {"model": R1_1_5B, "engine": {"max_model_len": 32768}}
    args |= {"adaptive_compute": {"enabled": True}, "scheduler": {"max_num_seqs": 1}}
    config = started.folder / "config.yaml"
    applications = [{"import_path": "deployments:app", "args": args}]
    config.write_text(yaml.safe_dump({"applications": applications}))

    started.deploy(config, server_environment(started.folder))
    wait_until(lambda: is_gone(old), START_TIMEOUT_S)
    wait_until(started.is_healthy)
    assert started.http.get("/v1/models").json()["data"][0]["max_model_len"] == 32768
    assert len(complete(started, "new", 8)["token_ids"]) == 8
    assert_goes_on(started, conversation)


def test_sigterm_lets_the_loop_finish_and_a_second_signal_ends_the_rest(started):
    def waiting():
        return started.metric("vllm:num_requests_waiting")

    holds_the_only_slot = Stream(started, "first", ENDLESS, hold_at=1, adaptive_compute=False)
    wait_until(lambda: holds_the_only_slot.token_ids)
    with ThreadPoolExecutor() as pool:
        question = {"messages": [{"role": "user", "content": "What is six times seven?"}]}
        asked = pool.submit(started.http.post, "/v1/chat/completions", json=question)
        wait_until(lambda: waiting() == 1)
        endless = Stream(started, "last", ENDLESS, hold_at=1, adaptive_compute=False)
        wait_until(lambda: waiting() == 2)

        send_signal(started, signal.SIGTERM)
        assert_draining(started)
        holds_the_only_slot.hang_up()
        report = asked.result().json()["choices"][0]["adaptive_compute"]
    assert (report["exit"], report["probes"]) == ("early", 2)

    wait_until(lambda: endless.token_ids)
    started.interrupt()
    endless.join()
    assert (endless.error["code"], endless.error["type"]) == (503, "ServiceUnavailableError")
    assert_stops_calmly(started)
