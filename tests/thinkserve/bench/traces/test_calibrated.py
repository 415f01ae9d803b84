"""Replay with no gold answers, and under `--max-changed`."""

import json

import pytest

from deployments.adaptive.audit.thresholds import level_of
from deployments.adaptive.config import AdaptiveSettings, options_for
from tests.support.data import shared_data
from tests.thinkserve.scripted_openai import refusal, run_json
from thinkserve.bench.traces.calibrated import scored, serve
from thinkserve.bench.traces.format import Trace


def run(number, early="7", final="7", kind="short"):
    """It is sure of `early` after 200 and 400 of its 1,000 tokens."""
    reply = {"cost": 3, "answer": early, "tokens": ["{", early, "}"], "logprobs": [-1e-7] * 3}
    probes = [{"position": position, **reply} for position in (200, 400)]
    lengths = {"tokens": 1000, "answer_tokens": 100}
    return {
        "id": number,
        "model": "m",
        "kind": kind,
        "final_answer": final,
        "probes": probes,
    } | lengths


def write(folder, runs):
    (folder / "traces.jsonl").write_text("\n".join(map(json.dumps, runs)))
    return folder / "traces.jsonl"


def test_traces_with_no_gold_report_changed_answers(tmp_path, capsys):
    runs = [run(0), run(1, final="8"), run(2, final=""), run(3, "{}", "{}", "json")]
    result = run_json(capsys, "bench", "replay", write(tmp_path, runs))
    assert (result["changed"], result["uncomparable"]) == (pytest.approx(1 / 3), 1)
    whole_answer = 400 + 2 * 3 + (3 + 8) + 2  # The second probe, with its marker, is the reply.
    assert result["tokens_saved"] == pytest.approx(1 - (3 * 303 + whole_answer) / 4000)
    assert "accuracy" not in result


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-loss 1", "--max-loss needs gold answers"),
        ("--max-changed 5", "--max-changed: Input should be less than 1"),
        ("--audit-share 0.1", "--audit-share needs --max-changed"),
    ],
)
def test_flags_that_cannot_apply_are_refused(tmp_path, capsys, flags, cause):
    assert cause in refusal(capsys, "bench", "replay", write(tmp_path, [run(0)]), *flags.split())


def test_exits_start_with_the_evidence_and_stop_when_the_traffic_turns_hard():
    settings = AdaptiveSettings(max_changed=0.05)
    options = options_for(settings, "m")
    easy, hard = (scored(Trace(**run(0, final=final)), options) for final in "78")
    served = list(serve([easy] * 3000 + [hard] * 3000, settings))
    assert [each.tokens for each in served[:200]] == [1006] * 200
    assert served[0].computed == 1006 + 2 * 7  # The default prompt has 7 tokens.
    assert level_of(served[2999].threshold) is not None
    assert served[-1].threshold is None
    assert 0 < sum(each.is_changed for each in served) < 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "saving"),
    [("r1-qwen-7b", 0.25), pytest.param("qwen3-8b", 0.32, marks=pytest.mark.wide)],
)
def test_on_recorded_runs_it_saves_tokens_within_the_limit(capsys, model, saving):
    path = shared_data(f"traces/{model}.jsonl.gz")
    figures = run_json(capsys, "bench", "replay", path, "--max-changed", 0.05)["calibrated"]
    assert figures["tokens_saved"] >= saving
    assert figures["changed"] <= 0.05
