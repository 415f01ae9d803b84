import itertools
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.server import free_port
from tests.thinkserve.scripted_openai import (
    early_exit,
    number_asked,
    refusal,
    reply,
    run_json,
    scripted_openai,
    write_problems,
)
from thinkserve.bench.capacity import load
from thinkserve.bench.capacity.server_state import ServerState
from thinkserve.cli import main

FULL_KV_CACHE = """
thinkserve_scheduler_max_num_seqs{rank="0"} 64
vllm:num_requests_running{rank="0"} 2
vllm:num_requests_waiting{rank="0"} 1
vllm:kv_cache_usage_perc{rank="0"} 0.97
"""


@pytest.fixture
def capacity(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "TICK_S", 0.02)
    problems = write_problems(tmp_path, 4)
    words = ["--output", tmp_path, "--requests", 6, "--max-concurrency", 3]
    return ["bench", "capacity", problems, *words]


def right_unless_cut_at_0(body):
    n = number_asked(body)
    if not body["adaptive_compute"]:
        return reply(f"\\boxed{{{n}}}", thinking=990)
    return reply(f"\\boxed{{{n or 9}}}", thinking=480, report=early_exit(7, 3))


def thinkserve(script=right_unless_cut_at_0, metrics=FULL_KV_CACHE):
    return scripted_openai(script, metrics=lambda: metrics, trial_report=early_exit())


def test_both_arms_get_the_same_requests_and_no_prompt_is_cached_for_its_repeat(capacity, capsys):
    with thinkserve() as (url, bodies):
        off, on = run_json(capsys, *capacity, "--url", url, "--gpus", 4)["arms"]

    assert (off["mean_tokens"], off["accuracy"], off["limit"]) == (1000, 1, "kv_cache")
    assert (on["mean_tokens"], on["accuracy"]) == (500, 3 / 4)
    assert on["ratio"] == pytest.approx(on["requests_per_s"] / off["requests_per_s"])
    assert on["requests_per_gpu_hour"] == pytest.approx(900 * on["requests_per_s"])

    for field in (False, {"kind": "short", "effort": "medium"}):
        own = [body for body in bodies if body["adaptive_compute"] == field]
        measured = sorted((body["seed"], number_asked(body)) for body in own if body["seed"] < 6)
        assert measured == [(0, 0), (1, 1), (2, 2), (3, 3), (4, 0), (5, 1)]
        assert own[0]["seed"] >= 6 <= own[-1]["seed"]  # Filler comes before them, and after.
    assert len({(number_asked(body), body["cache_salt"]) for body in bodies}) == len(bodies)
    assert max(Counter(body["cache_salt"] for body in bodies).values()) == 4


@pytest.mark.parametrize("status", [429, 503])
def test_a_refused_request_ends_the_run_and_the_finished_arm_is_kept(capacity, capsys, status):
    sent = itertools.count()

    def refuse_one(body):
        is_refused = body["adaptive_compute"] and next(sent) == 2
        return status if is_refused else right_unless_cut_at_0(body)

    with thinkserve(refuse_one) as (url, _):
        error = refusal(capsys, *capacity, "--url", url)
    assert "arm medium, problem" in error
    assert f"the server answered {status}: no room" in error
    assert "lower --max-concurrency" in error

    with thinkserve() as (url, bodies):
        assert main([*map(str, capacity), "--url", url]) == 0
    assert all(body["adaptive_compute"] for body in bodies)
    text = capsys.readouterr().out
    assert "times off (95%)" in text
    assert text.count("KV cache") == 2


def test_a_server_that_ignores_early_exit_gets_no_load(capacity, capsys):
    with scripted_openai(right_unless_cut_at_0, metrics=lambda: FULL_KV_CACHE) as (url, bodies):
        assert "early exit did not run" in refusal(capsys, *capacity, "--url", url)
    assert bodies == []


@pytest.mark.parametrize(
    ("metrics", "error"),
    [
        ("<html>", "no thinkserve engine reports"),
        ("thinkserve_scheduler_max_num_seqs 8", "--disable-log-stats"),
    ],
)
def test_a_server_without_the_metrics_gets_no_load(capacity, capsys, metrics, error):
    with thinkserve(metrics=metrics) as (url, bodies):
        assert error in refusal(capsys, *capacity, "--url", url)
    assert bodies == []


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ((), "cannot reach"),
        (("--arms", "light,heavy"), "--arms must include off"),
        (("--arms", "off,light,budget"), "budget:TOKENS"),
        (("--requests", 1), "at least 2"),
        (("--max-concurrency", 10**12), "ulimit -Hn"),
    ],
)
def test_what_cannot_work_is_refused(capacity, capsys, words, error):
    assert error in refusal(capsys, *capacity, "--url", f"127.0.0.1:{free_port()}", *words)


def test_the_state_adds_up_the_ranks_and_ignores_series_with_longer_names():
    second_rank = """
thinkserve_scheduler_max_num_seqs{rank="1"} 32
vllm:num_requests_waiting{rank="1"} 4
vllm:num_requests_waiting_by_reason{rank="1",reason="capacity"} 4
vllm:kv_cache_usage_perc{rank="1"} 0.53
thinkserve_steps_total{graph="full"} 30
thinkserve_steps_total{graph="none"} 10
thinkserve_ubatch_steps_total{ubatches="1"} 15
thinkserve_ubatch_steps_total{ubatches="3"} 25
"""
    state = ServerState.parse(FULL_KV_CACHE + second_rank)
    assert (state.ranks, state.slots, state.waiting, state.kv_usage) == (2, 96, 5, 0.75)
    assert (state.steps, state.full_graph_steps, state.split_steps) == (40, 30, 25)


def test_prefill_ranks_are_counted_apart_and_lend_no_slots_or_cache():
    prefill_rank = """
thinkserve_scheduler_max_num_seqs{rank="0",role="prefill"} 32
vllm:num_requests_waiting{rank="0",role="prefill"} 4
vllm:kv_cache_usage_perc{rank="0",role="prefill"} 0.01
thinkserve_steps_total{graph="none",role="prefill"} 10
"""
    state = ServerState.parse(FULL_KV_CACHE + prefill_rank)
    assert state == replace(ServerState.parse(FULL_KV_CACHE), prefill_ranks=1)
