"""The rehearsal acts out recorded runs, at measured step times."""

import csv
import math
from statistics import fmean, median

import pytest

from tests.gpu_path.test_live import LOOP, ask
from tests.rehearsal import script
from tests.rehearsal.models import R1_7B
from tests.rehearsal.server import serving
from tests.rehearsal.settings import Rehearsal
from tests.support.data import shared_data

THRESHOLD = 0.995


@pytest.mark.parametrize("requests", [1, 16, 64])
def test_a_decode_step_takes_as_long_as_was_measured(requests):
    setup = {"model": "llama2-70b", "hardware": "h100-80gb", "tensor_parallel": "8"}
    setup |= {"batch_size": str(requests), "prompt_size": "512"}
    with shared_data("step-times/perf_model.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if setup.items() <= row.items()]
    measured_ms = median(float(row["token_time"]) for row in rows)
    assert 1000 * Rehearsal().step_seconds(requests, 0) == pytest.approx(measured_ms, rel=0.1)


def is_sure(probe):
    return bool(probe.answer) and math.exp(fmean(probe.logprobs[1:])) > THRESHOLD


@pytest.mark.slow
def test_a_recorded_run_has_its_length_and_exits_only_where_a_probe_was_sure(tmp_path):
    traces = str(shared_data("traces/r1-qwen-7b.jsonl.gz"))
    runs = [run for run in script.read_runs(traces) if 1500 < run.tokens < 3000][:12]
    words = [R1_7B, LOOP, "--adaptive-compute-threshold", THRESHOLD]
    with serving(Rehearsal(traces=traces, speed=100), words, tmp_path) as server:
        exits = 0
        for run in runs:
            full = ask(server, script.prompt_for(run), adaptive_compute=False)
            assert len(full["token_ids"]) == run.tokens
            assert full["message"]["content"].endswith(f"\\boxed{{{run.final_answer}}}")

            short = ask(server, script.prompt_for(run))
            if short["adaptive_compute"]["exit"] == "early":
                exits += 1
                pairs = zip(short["token_ids"], full["token_ids"], strict=False)
                cut = next(index for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
                probe = [probe for probe in run.probes if probe.position <= cut][-1]
                assert is_sure(probe)
                assert short["message"]["content"].endswith(f"\\boxed{{{probe.answer}}}")
        assert exits >= sum(any(map(is_sure, run.probes)) for run in runs) / 2 > 0
