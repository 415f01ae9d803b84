"""One rank on two Ray nodes, with real weights."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml
from huggingface_hub import hf_hub_download

from tests.support import forks
from tests.support.actors import follower_actor, groups_up, is_gone, node_of, rank_actor, workers_in
from tests.support.hub import MODEL, serving_hub
from tests.support.models import tiny_qwen2
from tests.support.ranks import new_prompt
from tests.support.reference import TOLERANCE, reference_logits
from tests.support.server import (
    EXIT_AT_FIRST_PROBE,
    THINKING_TEMPLATE,
    Server,
    free_port,
    running,
    server_environment,
    wait_until,
)
from tests.support.streams import Stream, complete

SCRIPT = Path(forks.__file__).with_name("head_and_worker.py")
SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = ["Hello", "The capital of Peru is", "Count with me: one, two, three, four, five. " * 6]
BUDGET = 32


def downloaded(model):
    """The model's folder in the Hub's cache."""
    names = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    (folder,) = {Path(hf_hub_download(model, name)).parent for name in names}
    return str(folder)


@contextmanager
def two_nodes(folder, model, engine, hub=None, ready=Server.is_healthy):
    port, config = free_port(), folder / "config.yaml"
    sizes = {"max_model_len": 512, "max_num_batched_tokens": BUDGET, "max_num_seqs": 8}
    args = {"model": model, "device": "cpu", "engine": {"nnodes": 2} | sizes | engine}
    applications = [{"import_path": "deployments:app", "args": args}]
    http = {"host": "127.0.0.1", "port": port}
    whole = {"proxy_location": "HeadOnly", "http_options": http, "applications": applications}
    config.write_text(yaml.safe_dump(whole))
    environment = server_environment(folder)
    command = [sys.executable, SCRIPT, "--head-cpus=1", config]
    if hub:  # Each node gets its own cache.
        command.append(folder / "worker")
        environment |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(folder / "head")}
        environment |= {"HF_HUB_OFFLINE": "0", forks.VARIABLE: ""}
    with running(command, port, folder, environment=environment, ready=ready) as server:
        yield server


def best_tokens(model, prompt_ids, token_ids):
    logits = reference_logits(model, prompt_ids + token_ids[:-1])[len(prompt_ids) - 1 :]
    return logits.log_softmax(dim=-1).max(dim=-1)


def check_against_transformers(server, model, prompts, tokens=16):
    with ThreadPoolExecutor(len(prompts)) as pool:
        choices = list(pool.map(lambda each: complete(server, each, tokens, logprobs=0), prompts))
    for choice in choices:
        best = best_tokens(model, choice["prompt_token_ids"], choice["token_ids"])
        assert choice["token_ids"] == best.indices.tolist()
        expected = pytest.approx(best.values.tolist(), abs=TOLERANCE)
        assert choice["logprobs"]["token_logprobs"] == expected


def check_that_a_stream_outlives(server, model, kill):
    """`kill` is given the leader and the follower. The only group must restart whole."""
    (group,) = groups_up(server)
    actors = rank_actor(server, group, 0), follower_actor(server, group)
    assert len({node_of(server, actor) for actor in actors}) == 2
    workers = [worker for actor in actors for worker in workers_in(actor)]
    prompt = server.http.post("/tokenize", json={"prompt": PROMPTS[1]}).json()["tokens"]
    stream = Stream(server, prompt, 24, hold_at=8)
    wait_until(lambda: len(stream.token_ids) == 8)

    kill(*actors)
    wait_until(lambda: all(map(is_gone, [*actors, *workers])), 30)
    tokens = stream.result()
    assert tokens == best_tokens(model, prompt, tokens).indices.tolist()
    assert len(tokens) == 24
    (restarted,) = groups_up(server)
    assert restarted != group


def kill_with_hung_workers(actor):
    for worker in workers_in(actor):
        worker.suspend()
    actor.kill()


@pytest.mark.slow
def test_a_pipeline_restarts_whole_when_its_follower_dies(tmp_path):
    with two_nodes(tmp_path, downloaded(SMOL), {"pipeline_parallel_size": 2}) as server:
        assert server.metric("thinkserve_engine_up") == 1
        check_against_transformers(server, SMOL, PROMPTS)
        check_that_a_stream_outlives(
            server, SMOL, lambda _, follower: kill_with_hung_workers(follower)
        )


@pytest.mark.wide
def test_each_node_downloads_the_weights(tmp_path):
    with (
        serving_hub(downloaded(SMOL)) as hub,
        two_nodes(tmp_path, MODEL, {"pipeline_parallel_size": 2}, hub) as server,
    ):
        for node in ("head", "worker"):
            assert list((tmp_path / node).rglob("model.safetensors"))
        check_against_transformers(server, SMOL, PROMPTS)


@pytest.mark.wide
def test_tensor_parallelism_restarts_whole_when_its_leader_dies(tmp_path):
    with two_nodes(tmp_path, downloaded(GRANITE), {"tensor_parallel_size": 2}) as server:
        check_against_transformers(server, GRANITE, PROMPTS)
        check_that_a_stream_outlives(server, GRANITE, lambda leader, _: leader.kill())


@pytest.mark.wide
def test_stages_of_two_workers_preempt_exit_early_and_restart_when_one_worker_dies(tmp_path):
    model = tiny_qwen2()
    engine = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "num_gpu_blocks_override": 40}
    engine |= {"chat_template": THINKING_TEMPLATE, "reasoning_parser": "qwen3"}
    with two_nodes(tmp_path, model, engine) as server:
        prompts = [new_prompt(length) for length in range(1, 120, 10)]
        check_against_transformers(server, model, prompts, tokens=100)
        assert server.metric("vllm:num_preemptions_total") > 0

        def exit_early(question):
            body = {"messages": [{"role": "user", "content": question}], "temperature": 0}
            body |= {"max_tokens": 60, "adaptive_compute": EXIT_AT_FIRST_PROBE}
            body |= {"return_token_ids": True, "ignore_eos": True}
            return server.http.post("/v1/chat/completions", json=body).json()

        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(exit_early, ["Add 2 and 3.", "Add 4 and 5.", "Add 1 and 8."]))
        (end,) = server.http.post("/tokenize", json={"prompt": "</think>"}).json()["tokens"]
        for reply in replies:
            (choice,), cut = reply["choices"], EXIT_AT_FIRST_PROBE["token_interval"]
            assert choice["adaptive_compute"]["exit"] == "early"
            tokens = choice["token_ids"]
            best = best_tokens(model, reply["prompt_token_ids"], tokens).indices.tolist()
            assert tokens.index(end) < 40
            assert (tokens[:cut], tokens[45:]) == (best[:cut], best[45:])

        check_that_a_stream_outlives(
            server, model, lambda _, follower: workers_in(follower)[-1].kill()
        )


@pytest.mark.wide
def test_a_start_that_only_the_leader_refuses_fails_with_its_cause(tmp_path):
    engine = {"pipeline_parallel_size": 2, "kv_cache_memory_bytes": 20_000}

    def has_given_up(server):
        return "failed to start 3 times in a row" in server.log

    with two_nodes(tmp_path, tiny_qwen2(), engine, ready=has_given_up) as server:
        assert "KV cache" in server.log.partition("failed to start 3 times in a row")[2]
        assert " is ready." not in server.log
