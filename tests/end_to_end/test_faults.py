"""Faults against real processes, under load: two groups of two ranks, from a Serve config."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.actors import (
    engine_core,
    groups_serving,
    is_gone,
    rank_actor,
    replica_process,
)
from tests.support.models import tiny_moe
from tests.support.server import (
    BIN,
    EXIT_AT_FIRST_PROBE,
    SERVE_RUN,
    START_TIMEOUT_S,
    free_port,
    running,
    server_environment,
    wait_until,
)
from tests.support.streams import GREEDY, Stream, complete
from thinkserve.errors import UserError

pytestmark = pytest.mark.slow

TOKENS = 150
PROMPTS = [f"request {index}" for index in range(4)]
NEVER_EXITS = EXIT_AT_FIRST_PROBE | {"window": 64}


def write_config(folder, port, **application):
    args = {
        "model": tiny_moe(),
        "groups": 2,
        "engine": {"data_parallel_size": 2, "enable_expert_parallel": True, "max_model_len": 1024},
        "scheduler": {"max_num_seqs": 16},
        "cluster": {"stall_timeout_s": 30},
    }
    config = {
        "http_options": {"host": "127.0.0.1", "port": port},
        "applications": [{"import_path": "deployments:app", "args": args, **application}],
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return server_environment(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def started(environment):
    folder, port = Path(environment["HOME"]), free_port()
    command = [*SERVE_RUN, write_config(folder, port)]
    with running(command, port, folder, environment=environment) as server:
        yield server


@pytest.fixture
def cluster(started):
    """The deployment, once it has recovered from the test before."""
    wait_until(lambda: len(groups_serving(started)) == 2, START_TIMEOUT_S, "two groups")
    return started


@pytest.fixture(scope="module")
def undisturbed(started):
    body = GREEDY | {"prompt": PROMPTS, "max_tokens": TOKENS, "return_token_ids": True}
    choices = started.http.post("/v1/completions", json=body).json()["choices"]
    return [choice["token_ids"] for choice in choices]


def streams_on_every_rank(server, **body):
    streams = []
    for prompt in PROMPTS:
        streams.append(Stream(server, prompt, TOKENS, **body))
        wait_until(lambda: streams[-1].token_ids)
    return streams


def scheduler_state(server):
    try:
        return server.admin.get_scheduler()
    except UserError:
        return None


def test_the_config_file_gives_the_starting_values(cluster):
    rows = cluster.admin.get_scheduler()["replicas"]
    assert [(row["version"], row["config"]["max_num_seqs"]) for row in rows] == [(0, 16)] * 4


@pytest.mark.parametrize("fault", ["kill the core", "kill the actor", "freeze the core"])
def test_streams_move_to_the_other_group_and_the_gang_restarts_at_the_current_version(
    cluster, undisturbed, fault
):
    version = cluster.admin.set_scheduler({"max_num_seqs": len(fault)})["version"]
    group = min(groups_serving(cluster))
    actors = [rank_actor(cluster, group, rank) for rank in (0, 1)]
    family = [each for actor in actors for each in (actor, *actor.children(recursive=True))]
    victim = actors[1] if "actor" in fault else engine_core(actors[1])
    logged = len(cluster.log)

    seeded = streams_on_every_rank(cluster, temperature=1, seed=1)
    streams = streams_on_every_rank(cluster)
    assert all(stream.is_alive() for stream in streams + seeded)
    victim.suspend() if "freeze" in fault else victim.kill()

    assert [stream.result() for stream in streams] == undisturbed
    for stream in seeded:
        stream.join()
    errors = [stream.error["message"] for stream in seeded if stream.finish_reason is None]
    assert len(errors) == 2
    assert all("a seed cannot be continued exactly" in message for message in errors)

    wait_until(lambda: all(map(is_gone, family)), what="the old gang to go")
    wait_until(lambda: len(groups_serving(cluster) - {group}) == 2, START_TIMEOUT_S, "a new gang")
    rows = cluster.admin.get_scheduler()["replicas"]
    assert [(r["version"], r["config"]["max_num_seqs"]) for r in rows] == [
        (version, len(fault))
    ] * 4
    assert not re.search(r"Gateway pid=.*Traceback", cluster.log[logged:])


def test_generation_goes_on_without_the_controller_and_its_successor_knows_the_version(
    cluster, undisturbed
):
    before = cluster.admin.set_scheduler({"max_num_seqs": 11})
    streams = streams_on_every_rank(cluster)
    replica_process(cluster, "Controller").kill()

    assert complete(cluster, PROMPTS[0], 8)["token_ids"] == undisturbed[0][:8]
    assert [stream.result() for stream in streams] == undisturbed
    after = wait_until(lambda: scheduler_state(cluster))
    assert (after["version"], after["config"]) == (before["version"], before["config"])
    assert cluster.admin.reset_scheduler()["config"]["max_num_seqs"] == 16


def test_requests_outlive_an_adaptive_compute_replica(cluster, undisturbed):
    streams = streams_on_every_rank(cluster, adaptive_compute=NEVER_EXITS)
    assert all(stream.is_alive() for stream in streams)
    replica_process(cluster, "AdaptiveCompute").kill()

    def exits_early():
        choice = complete(cluster, "new", 40, adaptive_compute=EXIT_AT_FIRST_PROBE)
        return choice.get("adaptive_compute", {}).get("exit") == "early"

    assert [stream.result() for stream in streams] == undisturbed
    wait_until(lambda: cluster.metric("vllm:num_requests_running") == 0)
    wait_until(exits_early, START_TIMEOUT_S)


def test_scaling_down_lets_streams_finish_where_they_are(cluster, environment):
    # Seeded, so that none could be moved: to finish at all, it must finish on its own group.
    streams = [Stream(cluster, prompt, 1000, temperature=1, seed=1) for prompt in PROMPTS]
    wait_until(lambda: all(stream.token_ids for stream in streams))
    smaller = [{"name": "Engine", "num_replicas": 2}]
    config = write_config(cluster.folder, cluster.http.base_url.port, deployments=smaller)
    dashboard = re.search(r"dashboard at \S*?(http://[\d.:]+)", cluster.log)[1]
    deploy = [BIN / "serve", "deploy", config, "--address", dashboard]
    subprocess.run(deploy, env=environment, check=True, capture_output=True)

    wait_until(lambda: re.search(r"Removing 2 replicas from .*'Engine'", cluster.log))
    assert all(stream.is_alive() for stream in streams)
    assert [len(stream.result()) for stream in streams] == [1000] * 4
    wait_until(lambda: len(groups_serving(cluster)) == 1)


def test_with_no_group_left_streams_end_in_an_error_and_health_fails(started):
    streams = streams_on_every_rank(started)
    for group in groups_serving(started):
        engine_core(rank_actor(started, group, 0)).kill()

    for stream in streams:
        stream.join()
        assert (stream.error["code"], stream.finish_reason) == (503, None)
    assert not started.is_healthy()
    refusal = started.http.post("/v1/completions", json={"prompt": "a", "stream": True})
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")


def test_ctrl_c_during_a_restart_leaves_no_process(started):
    wait_until(lambda: "is loading" in started.log.rpartition("failed; its group restarts")[2])
    started.interrupt()
    wait_until(lambda: not started.processes())
