"""Adapters that are loaded under traffic, on pretended GPUs."""

import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.gpu_path.test_across_nodes import two_nodes
from tests.gpu_path.test_live import FAST, LOOP, ask
from tests.rehearsal.models import R1_7B
from tests.rehearsal.server import serving, workers_of
from tests.rehearsal.settings import Rehearsal
from tests.support.actors import groups_up, rank_actor, replica_process
from tests.support.adapters import write_adapter
from tests.support.server import wait_until
from tests.support.streams import Stream, complete


@pytest.fixture
def copies(monkeypatch):
    """Turns vLLM's switch on. Gives a function that lists the weights on the node's disk."""
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")

    def weights_in(folder):
        with suppress(FileNotFoundError):  # A rank is deleting one.
            return sorted(map(Path.read_text, Path(folder).glob("*/*/adapter_model.safetensors")))
        return None

    with tempfile.TemporaryDirectory() as folder:  # Short, as vLLM puts sockets in it.
        monkeypatch.setenv("TMPDIR", folder)
        yield lambda: weights_in(folder)


def change(server, route, **body):
    headers = {"Authorization": f"Bearer {server.admin_key}"}
    return server.http.post(f"/v1/{route}_lora_adapter", json=body, headers=headers)


def load(server, weights, rank=8):
    path = write_adapter(server.folder / "sql", weights, rank)
    return change(server, "load", lora_name="sql", lora_path=path, load_inplace=True)


def weights_used(server, request_id):
    """Those of each engine request that was made for it, but for the questions about its kind."""
    lines = (server.folder / "adapters-used.txt").read_text().splitlines()
    return [line.split()[2] for line in lines if request_id in line and "-kind-" not in line]


def held(server):
    return [worker["adapters"] for worker in workers_of(server)]


def kill_the_controller_and_the_rank(server):
    (group,) = groups_up(server)
    replica_process(server, "Controller").kill()
    rank_actor(server, group, 0).kill()


@pytest.mark.slow
def test_an_adapter_outlives_its_files_its_rank_and_the_controller(copies, tmp_path):
    words = [R1_7B, LOOP, "--enable-lora", "--max-loras", "2", "--enable-prompt-tokens-details"]
    with serving(Rehearsal(gpus=1, speed=FAST), words, tmp_path) as server:

        def cached_tokens():
            body = {"model": "sql", "prompt": "Hello. " * 100, "max_tokens": 1}
            usage = server.http.post("/v1/completions", json=body).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert load(server, "old").text == "Success: LoRA adapter 'sql' added successfully."
        assert held(server) == [["sql"]]
        assert ask(server, model="sql", request_id="probed")["adaptive_compute"]["exit"] == "early"
        assert weights_used(server, "probed") == ["old"] * 4
        assert cached_tokens() == 0 < cached_tokens()

        stream = Stream(server, "Hello", 40, hold_at=10, model="sql", request_id="moved")
        wait_until(lambda: len(stream.token_ids) == 10)
        assert "max_lora_rank" in load(server, "large", rank=512).text
        assert load(server, "new").status_code == 200
        assert (cached_tokens(), copies()) == (0, ["new", "old"])

        write_adapter(tmp_path / "sql", "never loaded")
        kill_the_controller_and_the_rank(server)
        stream.result()
        first, *after_the_move = weights_used(server, "moved")
        assert {first} == set(after_the_move) == {"old"}
        complete(server, "Hello", 1, model="sql", request_id="later")
        assert set(weights_used(server, "later")) == {"new"}

        assert change(server, "unload", lora_name="sql").status_code == 200
        assert server.http.post("/tokenize", json={"model": "sql", "prompt": ""}).status_code == 404
        wait_until(lambda: copies() == [])
        assert [] in held(server)


@pytest.mark.wide
def test_a_rank_restarts_with_its_module_after_bad_files_took_its_place(copies, tmp_path):
    module = f"sql={write_adapter(tmp_path / 'sql', 'first')}"
    words = [R1_7B, LOOP, "--enable-lora", "--lora-modules", module]
    with serving(Rehearsal(gpus=1, speed=FAST), words, tmp_path) as server:
        stream = Stream(server, "Hello", 40, hold_at=10, model="sql", request_id="moved")
        wait_until(lambda: len(stream.token_ids) == 10)
        assert "max_lora_rank" in load(server, "large", rank=512).text
        kill_the_controller_and_the_rank(server)
        stream.result()
        first, *after_the_move = weights_used(server, "moved")
        assert {first} == set(after_the_move) == {"first"}


@pytest.mark.wide
def test_a_pipeline_across_nodes_serves_on_after_an_adapter_that_fails(copies, tmp_path):
    with two_nodes(tmp_path, {"pipeline_parallel_size": 2, "enable_lora": True}) as server:
        expected = complete(server, "Hello", 20)["token_ids"]
        assert "max_lora_rank" in load(server, "large", rank=512).text
        assert complete(server, "Hello", 20)["token_ids"] == expected
        assert load(server, "fine").status_code == 200
        assert (held(server), copies()) == ([["sql"]] * 2, ["fine"])
        assert complete(server, "Hello", 20, model="sql")["token_ids"] == expected
        assert "its group restarts" not in server.log
