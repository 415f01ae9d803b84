import json
import os
import signal
import threading
from pathlib import Path

import pytest

from tests.support.server import EXIT_AT_FIRST_PROBE
from tests.thinkserve.scripted_openai import (
    early_exit,
    number_asked,
    refusal,
    reply,
    run_json,
    scripted_openai,
    write_problems,
)
from thinkserve.bench.accuracy.arms import equal_budget, parse_arms
from thinkserve.bench.common.intervals import paired_interval, share_interval
from thinkserve.bench.common.journal import Journal
from thinkserve.cli import main
from thinkserve.client.openai_api import Reply
from thinkserve.errors import UserError

PROMPTS = Path(__file__).parents[4] / "examples" / "prompts"


def solver(body):
    """Always right in full. Cut short by the loop it misses problem 0, and by a budget, 0 and 1."""
    n = number_asked(body)
    if body["adaptive_compute"]:
        return reply(f"\\boxed{{{n or 99}}}", thinking=40, report=early_exit())
    if budget := body.get("thinking_token_budget"):
        return reply(f"\\boxed{{{n if n > 1 else 99}}}", thinking=budget)
    return reply(f"\\boxed{{{n}}}")


@pytest.fixture
def batch(tmp_path):
    return ["bench", "batch", str(write_problems(tmp_path, 4)), "--output", str(tmp_path)]


def test_arms_are_charged_all_their_tokens_and_paired_against_off(batch, tmp_path, capsys):
    with scripted_openai(solver) as (url, bodies):
        result = run_json(capsys, *batch, "--url", url, "--arms", "budget,medium,off")
    off, medium, budget = result["arms"]

    assert (off["tokens"], off["accuracy"]) == (4 * 100, 1)
    assert medium["tokens"] == 4 * (40 + 10 + 7 + 3)
    assert medium["exits"] == {"early": 4, "natural": 0, "length": 0}
    assert (medium["tokens_saved"], medium["accuracy_points"]) == (pytest.approx(0.4), -25)
    assert (budget["thinking_token_budget"], budget["tokens"]) == (50, medium["tokens"])
    assert budget["accuracy_points"] == -50
    assert {(number_asked(body), body["seed"]) for body in bodies} == {(n, n) for n in range(4)}
    assert len({body["cache_salt"] for body in bodies}) == 3
    assert json.loads((tmp_path / "batch.json").read_text()) == result
    assert (tmp_path / "batch.png").read_bytes().startswith(b"\x89PNG")


def test_only_problems_with_a_short_answer_state_their_kind(batch, tmp_path, capsys):
    unlabelled = ["bench", "batch", PROMPTS / "chat.jsonl", "--output", tmp_path / "chat"]
    kinds = []
    for words in (batch, unlabelled):
        with scripted_openai(lambda _: reply("\\boxed{0}")) as (url, bodies):
            run_json(capsys, *words, "--url", url, "--arms", "medium")
        kinds.append({body["adaptive_compute"].get("kind") for body in bodies})
    assert kinds == [{"short"}, {None}]


def test_a_budget_is_matched_when_the_server_counts_no_thinking_tokens(batch, capsys):
    def as_deepseek_r1(body):
        if body["adaptive_compute"]:
            return reply("\\boxed{0}", thinking=0, answer=80, report=early_exit())
        return reply("\\boxed{0}", thinking=0, answer=100)

    with scripted_openai(as_deepseek_r1) as (url, _):
        arms = run_json(capsys, *batch, "--url", url, "--arms", "off,medium,budget")["arms"]
    answer = 100 - len("Perhaps \\boxed{0}.")
    assert arms[-1]["thinking_token_budget"] == (80 + 7 + 3) - answer


def test_a_box_in_unfinished_thinking_is_no_answer(batch, capsys):
    with scripted_openai(lambda _: reply("", answer=0, finish_reason="length")) as (url, _):
        (off,) = run_json(capsys, *batch, "--url", url, "--arms", "off", "--limit", 1)["arms"]
    assert (off["accuracy"], off["exits"]["length"]) == (0, 1)


def test_a_run_that_exits_early_and_then_hits_the_cap_counts_as_truncated(batch, capsys):
    def by_problem(body):
        report = early_exit() if (n := number_asked(body)) < 3 else None
        return reply("So", report=report, finish_reason="length" if n else "stop")

    with scripted_openai(by_problem) as (url, _):
        (medium,) = run_json(capsys, *batch, "--url", url, "--arms", "medium")["arms"]
        assert main([*batch, "--url", url, "--arms", "medium"]) == 0
    assert medium["exits"] == {"early": 3, "natural": 0, "length": 1}
    assert (medium["truncated"], medium["truncated_after_exit"]) == (3, 2)
    assert "3 of 4 runs ran out of tokens, 2 of them after an early exit" in capsys.readouterr().out


def test_a_rescued_answer_is_graded_and_counted_apart(batch, capsys):
    def by_problem(body):
        n = number_asked(body)
        report = early_exit() | {"reason": "max_tokens" if n else "settled"}
        return reply(f"\\boxed{{{n}}}" if n else "So", report=report, finish_reason="length")

    with scripted_openai(by_problem) as (url, _):
        (medium,) = run_json(capsys, *batch, "--url", url, "--arms", "medium")["arms"]
        assert main([*batch, "--url", url, "--arms", "medium"]) == 0
    assert medium["accuracy"] == 0.75
    assert (medium["truncated"], medium["truncated_after_exit"], medium["rescued"]) == (4, 1, 3)
    assert "For 3 the server cut the thinking" in capsys.readouterr().out


def test_ctrl_c_keeps_every_finished_reply(batch, capsys):
    resumed = threading.Event()

    def interrupt_at_the_third(body):
        if number_asked(body) == 2 and not resumed.is_set():
            os.kill(os.getpid(), signal.SIGINT)
            resumed.wait(60)
        return solver(body)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with scripted_openai(interrupt_at_the_third) as (url, bodies):
        words = [*batch, "--url", url, "--arms", "off", "--concurrency", "1"]
        try:
            assert main(words) == 130
        finally:
            signal.signal(signal.SIGINT, before)
            resumed.set()
        assert main(words) == 0

    assert list(map(number_asked, bodies)) == [0, 1, 2, 2, 3]
    assert "off was resumed" in capsys.readouterr().out


def test_a_failure_names_its_problem_and_keeps_the_others(batch, tmp_path, capsys):
    with scripted_openai(lambda body: solver(body) if number_asked(body) else 400) as (url, _):
        message = refusal(capsys, *batch, "--url", url)
        assert "problem 0: the server answered 400: no room" in message
        assert len((tmp_path / "batch.journal.jsonl").read_text().splitlines()) == 1 + 3

        message = refusal(capsys, *batch, "--url", url, "--temperature", 0)
        assert "--temperature was 0.6 and is now 0.0" in message
        write_problems(tmp_path, 5)
        assert "the problems' digest was" in refusal(capsys, *batch, "--url", url)


def test_a_torn_last_line_is_dropped_on_resuming(tmp_path):
    with Journal(tmp_path, "batch", {}) as journal:
        journal.add({"n": 1})
    journal.path.write_text(journal.path.read_text() + '{"n": ')
    with Journal(tmp_path, "batch", {}) as journal:
        journal.add({"n": 2})
    with Journal(tmp_path, "batch", {}) as journal:
        assert journal.rows == [{"n": 1}, {"n": 2}]


def test_a_journal_refuses_a_second_writer_and_another_version(tmp_path):
    with Journal(tmp_path, "batch", {}) as journal, pytest.raises(UserError, match="another run"):
        Journal(tmp_path, "batch", {}).__enter__()
    journal.path.write_text('{"version": 2}\n{}\n')
    with pytest.raises(UserError, match="version 2 is not supported"):
        Journal(tmp_path, "batch", {}).__enter__()


@pytest.mark.parametrize(
    ("arms", "cause"),
    [
        ("off,hard", "'hard' is not"),
        ("off,budget", "needs an effort"),
        ("light,budget", "arms off"),
    ],
)
def test_bad_arms_are_named(arms, cause):
    with pytest.raises(UserError, match=cause):
        parse_arms(arms, {})


def test_an_equal_budget_expects_an_answer_from_runs_that_were_cut_off():
    runs = [Reply(tokens=50, thinking_tokens=30), Reply(tokens=200, thinking_tokens=200)]
    assert equal_budget(runs, tokens=50 + 100 + 20, max_tokens=200) == 100


def test_intervals_keep_their_width_when_every_problem_agrees():
    # Wilson's bound is then n / (n + z²), and Bonett and Price's is z √2 / (n + 2).
    assert share_interval([1] * 16) == pytest.approx((16 / (16 + 3.8415), 1), abs=1e-4)
    assert paired_interval([1] * 16, [1] * 16) == pytest.approx((-0.154, 0.154), abs=1e-3)


def test_live_prompts_without_answers_give_exits_and_no_accuracy(server, tmp_path, capsys):
    result = run_json(
        capsys,
        *("bench", "batch", PROMPTS / "code.jsonl", "--output", tmp_path, "--limit", 1),
        *("--arms", "off,medium,budget:8", "--max-tokens", 56, "--temperature", 0),
        *("--adaptive-compute", json.dumps(EXIT_AT_FIRST_PROBE)),
    )
    off, medium, _ = result["arms"]

    assert "accuracy" not in off
    assert (off["tokens"], off["exits"]["length"], off["loop_runs"]) == (56, 1, 0)
    assert medium["exit_rate"] == 1
    assert medium["tokens"] > medium["delivered_tokens"]
    rows = map(json.loads, (tmp_path / "batch.journal.jsonl").read_text().splitlines()[1:])
    thinking = {row["arm"]: row["reply"]["thinking_tokens"] for row in rows}
    assert thinking["off"] == 56
    assert thinking["budget:8"] <= 8


def test_an_option_that_the_server_refuses_fails_before_any_arm_runs(
    server, batch, tmp_path, capsys
):
    message = refusal(capsys, *batch, "--adaptive-compute", '{"window": 0}')
    assert "arm light: the server answered 400: adaptive_compute.window" in message
    assert (tmp_path / "batch.journal.jsonl").read_text() == ""
