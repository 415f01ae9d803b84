"""`votes/` holds samples in their first format, which `bench batch` took from a scripted server."""

from pathlib import Path

import pytest

from tests.thinkserve.scripted_openai import run_json
from thinkserve.bench.votes.recordings import read_recording
from thinkserve.bench.votes.replay import Run

SAMPLES = Path(__file__).parent / "votes" / "samples.off.jsonl"


def test_a_samples_file_gives_the_same_runs():
    _, second = read_recording(SAMPLES, "off").problems
    assert second.runs == [
        Run("2", 100, is_right=False),
        Run("", 400, is_right=False, ran_out=True),
        Run("1", 200, is_right=True),
        Run("\\frac{2}{2}", 250, is_right=True),
    ]


def test_a_samples_file_replays(capsys):
    result = run_json(capsys, "bench", "votes", SAMPLES, "--shuffles", "20")
    assert (result["votes"], result["accuracy"]) == (4, 1)
    assert result["single_accuracy"] == pytest.approx(5 / 8)
