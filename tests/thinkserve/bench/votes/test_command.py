import gzip
import json
import math

import pytest

from tests.support.data import shared_data
from tests.thinkserve.scripted_openai import refusal, run_json
from thinkserve.cli import main

VOTES = ("bench", "votes")


def problem(answers, gold="1", **fields):
    return {"gold": gold, "samples": [{"answer": a, "tokens": 100} for a in answers]} | fields


def trace(final_answer, probed=None, **fields):
    """A run of 1,000 tokens, 100 of them its answer. A sure probe at 400 finds `probed`."""
    probe = {"position": 400, "cost": 4, "answer": probed, "logprobs": [math.log(0.99999)] * 4}
    run = {"id": "a", "model": "any", "gold": "1", "tokens": 1000, "answer_tokens": 100}
    return run | {"final_answer": final_answer, "probes": [probe] if probed else []} | fields


@pytest.fixture
def write(tmp_path):
    def file(*records, name="samples.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(each) + "\n" for each in records))
        return str(tmp_path / name)

    return file


def test_each_file_counts_once_in_the_means(write, capsys):
    right, wrong = write(problem("1" * 16)), write(*[problem("2" * 16)] * 3, name="wrong.jsonl")
    result = run_json(capsys, *VOTES, right, wrong, "--shuffles", 2)
    assert (result["accuracy"], result["majority_accuracy"]) == (0.5, 0.5)
    assert (result["tokens_ratio"], result["latency_ratio"]) == (4 / 16, 1)
    assert [(file["problems"], file["accuracy"]) for file in result["files"]] == [(1, 1), (3, 0)]
    assert result["files"][1]["tokens_ratio_95"] == [4 / 16, 4 / 16]


def test_exact_starts_every_sample(write, capsys):
    words = [write(problem("1" * 16)), "--vote-rule", "exact", "--votes", 8, "--shuffles", 1]
    assert run_json(capsys, *VOTES, *words)["started"] == 8


@pytest.mark.parametrize(("kind", "accuracy"), [("short", 1), ("json", 0)])
def test_answers_are_compared_as_the_server_compares_their_kind(write, capsys, kind, accuracy):
    file = write(problem(["7", "7", "1/2", "0.5", "\\frac12"], gold="0.5", kind=kind))
    assert run_json(capsys, *VOTES, file, "--shuffles", 20)["accuracy"] == accuracy


@pytest.mark.parametrize(("defaults", "started"), [({"unit": "m", "exact": False}, 2), ({}, 3)])
def test_calls_that_differ_only_by_a_default_vote_together(write, capsys, defaults, started):
    arguments = ({}, {"unit": "m"}, {"exact": False})
    calls = [json.dumps([{"name": "f", "arguments": each}]) for each in arguments]
    file = write(problem(calls, None, kind="tool_call", defaults={"f": defaults}))
    assert run_json(capsys, *VOTES, file, "--shuffles", 5)["started"] == started


def test_the_seed_alone_decides_the_shuffles(write, capsys):
    words = [*VOTES, write(problem("1122311221312312")), "--votes", 8, "--shuffles", 50]
    first, again, other = (run_json(capsys, *words, "--seed", seed) for seed in (1, 1, 2))
    assert first == again
    assert first["tokens_ratio"] != other["tokens_ratio"]


def test_a_gzipped_file_with_numbers_nulls_and_windows_line_ends_is_read(tmp_path, capsys):
    text = "\N{ZERO WIDTH NO-BREAK SPACE}" + json.dumps(problem([1, 1.0, None, 2], 1)) + "\r\n\r\n"
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    result = run_json(capsys, *VOTES, tmp_path / "a.jsonl.gz", "--shuffles", 9)
    assert (result["accuracy"], result["single_accuracy"]) == (1, 0.5)


@pytest.mark.parametrize("gold", ["1", None])
def test_the_table_and_the_plot_need_no_gold_answers(write, tmp_path, capsys, gold):
    file = write(problem("1" * 8, gold))
    assert main([*VOTES, file, "--shuffles", "1", "--output", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "0.50 (0.50 to 0.50)" in printed
    assert ("Accuracy" in printed) == bool(gold)
    sweep = json.loads((tmp_path / "votes.json").read_text())["sweep"]
    assert {each["votes"]: each["tokens_over_single"] for each in sweep} == {1: 1, 3: 2, 5: 3, 8: 4}
    assert (tmp_path / "votes.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("effort", "accuracy", "tokens"), [("medium", 0, 504), ("off", 1, 1000)])
def test_a_trace_votes_with_the_answer_and_the_tokens_of_its_exit(
    write, capsys, effort, accuracy, tokens
):
    file = write(*[trace("1", probed="2")] * 3)
    result = run_json(capsys, *VOTES, file, "--effort", effort, "--shuffles", 1)
    assert (result["accuracy"], result["majority_accuracy"]) == (accuracy, 1)
    assert result["tokens_ratio"] == pytest.approx(2 * tokens / 3000)


def test_a_trace_that_ended_mid_thought_does_not_vote(write, capsys):
    file = write(trace("1"), *[trace("2", answer_tokens=0)] * 2)
    assert run_json(capsys, *VOTES, file, "--shuffles", 20)["accuracy"] == 1


@pytest.mark.parametrize(
    ("records", "flags", "message"),
    [
        ([], "", "holds no problems"),
        ([{"question": "Why?"}], "", "line 1: needs a list of `samples`"),
        ([problem("")], "", "line 1: samples: List should have at least 1 item"),
        ([{"samples": [{"answer": "1"}]}], "", "samples.0.tokens: Field required"),
        ([{"samples": [{"tokens": 5}]}], "", "samples.0.answer: Field required"),
        ([problem("11", version=2)], "", "samples version 2 is not supported"),
        ([problem("1111"), problem("11")], "--votes 3", "line 2 has 2: give --votes 2"),
        ([problem("1")], "", "line 1 has only one sample"),
        ([problem("11"), problem("11", None)], "", "line 2 has no `gold` answer"),
        ([problem("11")], "--effort light", "--effort needs traces"),
        ([trace("1"), trace("1", model="other")], "", "mixes runs of any and other"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(write, capsys, records, flags, message):
    assert message in refusal(capsys, *VOTES, write(*records), *flags.split())


@pytest.fixture
def public(capsys):
    files = sorted(shared_data("votes").glob("*.jsonl.gz"))
    return lambda *flags: run_json(capsys, *VOTES, *files, *flags)


@pytest.mark.slow
@pytest.mark.parametrize(("votes", "tokens"), [(8, 0.68), (16, 0.45), (32, 0.29)])
def test_lead_keeps_the_majoritys_accuracy_on_public_samples(public, votes, tokens):
    result = public("--votes", votes)
    assert result["tokens_ratio"] <= tokens
    assert result["latency_ratio"] <= 1.05
    assert result["accuracy_points"] >= -0.5
    assert min(file["accuracy_points"] for file in result["files"]) >= -2


@pytest.mark.slow
def test_exact_gives_the_majoritys_answers_sooner_on_public_samples(public):
    result = public("--votes", 16, "--vote-rule", "exact")
    assert (result["changed"], result["accuracy_points"]) == (0, 0)
    assert result["latency_ratio"] <= 0.7
