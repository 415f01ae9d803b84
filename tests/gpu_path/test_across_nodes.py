"""Ranks that span two nodes of pretended GPUs, under a head that has none."""

import re
import sys
from contextlib import contextmanager

import pytest
import yaml

from tests.gpu_path.test_live import FAST, check_serving
from tests.rehearsal.models import R1_7B
from tests.rehearsal.server import rehearsing, workers_of
from tests.rehearsal.settings import Rehearsal
from tests.support.actors import follower_actor, groups_up, is_gone, rank_actor, workers_in
from tests.support.server import START_TIMEOUT_S, free_port, wait_until
from tests.support.streams import Stream, complete, traffic

pytestmark = pytest.mark.wide


@contextmanager
def two_nodes(folder, engine, **settings):
    port, config = free_port(), folder / "config.yaml"
    args = {"model": R1_7B, "device": "gpu", "adaptive_compute": {"enabled": True}} | settings
    args["engine"] = {"nnodes": 2} | engine
    applications = [{"import_path": "deployments:app", "args": args}]
    http = {"host": "127.0.0.1", "port": port}
    whole = {"proxy_location": "HeadOnly", "http_options": http, "applications": applications}
    config.write_text(yaml.safe_dump(whole))
    (key_file := folder / ".config" / "thinkserve" / "admin-key").parent.mkdir(parents=True)
    key_file.write_text("an-admin-key")
    variables = {"THINKSERVE_ADMIN_KEY": "an-admin-key"}
    command = [sys.executable, "-m", "tests.rehearsal.cluster", config]
    with rehearsing(Rehearsal(gpus=2, speed=FAST), command, port, folder, **variables) as server:
        yield server


def group_by_header(server, rank):
    """The group that serves a request for this data-parallel rank."""

    def served():
        return {g: server.metric("vllm:request_success_total", group=g) for g in groups_up(server)}

    before = served()
    Stream(server, "a", 1, headers={"X-data-parallel-rank": str(rank)}).result()
    (group,) = wait_until(lambda: [g for g, count in served().items() if count > before[g]])
    return group


def test_two_pipelines_are_two_ranks_and_take_over_each_others_streams(tmp_path):
    with two_nodes(tmp_path, {"pipeline_parallel_size": 2}, groups=2) as server:
        check_serving(server, ranks=2)
        workers = workers_of(server)
        places = [(node, [gpu]) for node in "ab" for gpu in (0, 1)]
        assert [(worker["node"], worker["given"]) for worker in workers] == places
        assert len({worker["compile_cache"] for worker in workers}) == 4
        first, second = (group_by_header(server, rank) for rank in (0, 1))
        assert first != second

        expected = complete(server, "Hello", 40)["token_ids"]
        stream = Stream(server, "Hello", 40, headers={"X-data-parallel-rank": "0"}, hold_at=10)
        wait_until(lambda: len(stream.token_ids) == 10)
        follower_actor(server, first).kill()
        assert stream.result() == expected
        assert server.metric("thinkserve_failovers_total", group=second) == 1

        wait_until(lambda: len(groups_up(server) - {first}) == 2, START_TIMEOUT_S)
        assert group_by_header(server, 0) not in (first, second)


def test_load_adds_a_whole_rank_whose_follower_stays_until_it_has_drained(tmp_path):
    cluster = {"max_groups": 2, "queue_depth": 1, "upscale_delay_s": 0, "downscale_delay_s": 1}
    settings = {"cluster": cluster, "scheduler": {"max_num_seqs": 8}}
    with two_nodes(tmp_path, {"tensor_parallel_size": 2}, **settings) as server:
        # These overfill one rank by less than its follower would seem to add.
        with traffic(server, 12, 1000, hold_at=1, adaptive_compute=False):
            wait_until(lambda: len(groups_up(server)) == 2, START_TIMEOUT_S)
            actors = {
                group: [rank_actor(server, group, 0), follower_actor(server, group)]
                for group in groups_up(server)
            }
            server.admin.set_scheduler({"max_num_seqs": 16})
            streams = [
                Stream(server, "Hi", 40, headers={"X-data-parallel-rank": rank}, hold_at=10)
                for rank in "01"
            ]
            wait_until(lambda: all(len(stream.token_ids) == 10 for stream in streams))
            for processes in actors.values():
                processes += [worker for actor in processes for worker in workers_in(actor)]

        wait_until(lambda: re.search(r"Removing 2 replicas from .*'Engine'", server.log))
        with pytest.raises(AssertionError, match="Gave up"):
            wait_until(lambda: any(is_gone(p) for each in actors.values() for p in each), 5)
        assert [len(stream.result()) for stream in streams] == [40, 40]
        assert server.metric("thinkserve_failovers_total") == 0
        wait_until(lambda: any(all(map(is_gone, each)) for each in actors.values()), 30)
        assert "its group restarts" not in server.log
