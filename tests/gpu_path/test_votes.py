"""Votes on pretended GPUs, whose samples act out recorded ones."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rehearsal.models import R1_7B
from tests.rehearsal.server import serving
from tests.rehearsal.settings import Rehearsal
from tests.support.actors import rank_actor
from tests.support.holds import Hold
from tests.support.server import wait_until

pytestmark = pytest.mark.slow

PROBLEMS = {
    "easy": [("7", 200), ("7", 300), ("7", 400), ("8", 9000)],
    "slow-first": [("8", 9000), ("7", 200), ("7", 300), ("7", 400)],
    "split": [("5", 100), ("7", 200), ("7", 300), ("7", 400), ("7", 500), *[("9", 9000)] * 11],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("votes")
    lines = (
        {"id": name, "samples": [{"answer": answer, "tokens": n} for answer, n in samples]}
        for name, samples in PROBLEMS.items()
    )
    (path := folder / "samples.jsonl").write_text("\n".join(map(json.dumps, lines)))
    words = [R1_7B, "--groups", 2, "--reasoning-parser", "deepseek_r1"]
    with serving(Rehearsal(gpus=2, traces=str(path), speed=10), words, folder) as server:
        yield server


def vote(server, text, adaptive_compute=(), **body):
    body["messages"] = [{"role": "user", "content": text}]
    body["adaptive_compute"] = {"votes": 16, **dict(adaptive_compute)}
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    reply = response.json()
    return reply["choices"][0], reply["usage"]


def running(server):
    return [rank["running"] for rank in server.admin.get_scheduler()["replicas"]]


def test_samples_share_one_prefill_and_end_with_the_decision(server):
    def prefilled():
        return server.metric("thinkserve_prompt_cache_tokens_total", result="miss")

    before = prefilled()
    choice, usage = vote(server, "x" * 3000 + " [run easy] \\boxed{}")
    tally = {"started": 4, "finished": 3, "agreeing": 3, "answers": {"7": 3}}
    assert choice["adaptive_compute"]["vote"] == tally
    assert choice["message"]["content"].endswith("\\boxed{7}")
    # The fourth sample ran for as long as the third, and for the few steps of its abort.
    assert 200 + 300 + 400 + 390 <= usage["completion_tokens"] < 2000
    assert usage["prompt_tokens"] <= prefilled() - before < 1.1 * usage["prompt_tokens"]
    wait_until(lambda: not any(running(server)))


@pytest.mark.parametrize("early_exit", [{}, {"effort": "light"}])
def test_a_request_of_unknown_kind_need_not_wait_for_its_first_sample(server, early_exit):
    choice, _ = vote(server, "[run slow-first]", early_exit)
    assert choice["adaptive_compute"]["vote"]["answers"] == {"7": 3}


def test_seeded_and_unseeded_votes_survive_the_loss_of_their_group(server):
    hold = Hold(10_000, at=50)
    text = "x" * 3000 + " [run split] \\boxed{}"  # Long, so that both votes go to one rank.
    with ThreadPoolExecutor() as pool:
        replies = []
        for seed in (None, 3):
            replies.append(pool.submit(vote, server, text, seed=seed, **hold.fields))
            wait_until(lambda: max(running(server)) == 4 * len(replies))
        ranks = server.admin.get_scheduler()["replicas"]
        (busy,) = (rank for rank in ranks if rank["running"])
        rank_actor(server, busy["group"], 0).kill()
        wait_until(lambda: server.metric("thinkserve_failovers_total") >= 4)
        hold.release()
        for choice, _ in (reply.result() for reply in replies):
            assert choice["adaptive_compute"]["vote"]["answers"] == {"7": 4, "5": 1}
            assert choice["message"]["reasoning"].count("Okay") == 1
