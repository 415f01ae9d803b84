import json

import pytest

from tests.thinkserve.scripted_openai import (
    early_exit,
    number_asked,
    refusal,
    reply,
    run_json,
    scripted_openai,
    write_problems,
)
from thinkserve.cli import main

VOTE = {"started": 5, "finished": 4, "agreeing": 3, "answers": {}}


@pytest.fixture
def batch(tmp_path):
    return ["bench", "batch", str(write_problems(tmp_path, 2)), "--output", str(tmp_path)]


def voter(body):
    """Wrong alone, and right in a vote."""
    if not body["adaptive_compute"]:
        return reply("\\boxed{99}")
    report = early_exit(0, 0) | {"vote": VOTE}
    return reply(f"\\boxed{{{number_asked(body)}}}", thinking=440, report=report)


def test_the_effort_arms_vote_against_one_sample(batch, capsys):
    with scripted_openai(voter) as (url, bodies):
        words = [*batch, "--url", url, "--votes", "8", "--vote-rule", "exact"]
        off, medium = run_json(capsys, *words)["arms"]
        assert main(words) == 0
    voting = {"kind": "short", "effort": "medium", "votes": 8, "vote_rule": "exact"}
    assert [body["adaptive_compute"] for body in bodies] == [False, False, voting, voting]
    assert "vote" not in off
    assert medium["vote"] == {"runs": 2, "started": 5, "finished": 4, "agreeing": 3}
    assert (medium["tokens"], medium["accuracy_points"]) == (2 * 450, 100)
    assert "2 of 2 replies came from a vote. On average 5.0 samples" in capsys.readouterr().out


def test_a_server_that_ignores_votes_is_pointed_out(batch, capsys):
    with scripted_openai(lambda _: reply("\\boxed{0}")) as (url, _):
        assert main([*batch, "--url", url, "--votes", "8"]) == 0
    assert "medium: no reply came from a vote" in capsys.readouterr().out


def test_a_run_with_votes_is_not_resumed_without_them(batch, capsys):
    with scripted_openai(voter) as (url, _):
        run_json(capsys, *batch, "--url", url, "--votes", "8")
        assert "--votes was 8 and is now unset" in refusal(capsys, *batch, "--url", url)


def test_a_finished_run_gives_samples_that_replay(batch, tmp_path, capsys):
    def sampler(body):
        """Each problem's first run is cut off, and its others are right."""
        if body["seed"] < 2:
            return reply("", thinking=200, answer=0, finish_reason="length")
        return reply(f"\\boxed{{{number_asked(body)}}}", report=early_exit())

    with scripted_openai(sampler) as (url, bodies):
        words = [*batch, "--url", url, "--arms", "medium", "--samples", "3"]
        run_json(capsys, *words)
        assert not list(tmp_path.glob("samples*"))
        (arm,) = run_json(capsys, *words, "--record-samples")["arms"]
    assert len(bodies) == 6
    last = json.loads((tmp_path / "samples.medium.jsonl").read_text().splitlines()[1])
    right = {"answer": "1", "tokens": 100 + 7 + 3, "truncated": False}
    assert (last["version"], last["gold"]) == (1, "1")
    assert last["samples"] == [{"answer": "", "tokens": 200, "truncated": True}, right, right]

    replayed = run_json(capsys, "bench", "votes", arm["samples_file"], "--shuffles", "9")
    assert (replayed["accuracy"], replayed["single_accuracy"]) == (1, pytest.approx(2 / 3))


def test_the_winners_of_a_servers_default_vote_are_not_recorded_as_samples(batch, tmp_path, capsys):
    with scripted_openai(voter) as (url, _):
        flags = ["--arms", "off,medium", "--samples", "2", "--record-samples"]
        run_json(capsys, *batch, "--url", url, *flags)
    assert [path.name for path in tmp_path.glob("samples*")] == ["samples.off.jsonl"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vote-rule exact", "--vote-rule needs --votes"),
        ("--votes 8 --arms off", "add one to --arms"),
        ("--record-samples", "give --samples N"),
        ("--record-samples --samples 2 --votes 8 --arms medium", "an arm that does not vote"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(batch, capsys, flags, message):
    assert message in refusal(capsys, *batch, *flags.split())
