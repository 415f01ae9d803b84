"""A sweep's winner against the settings in force, with the figures of each load scripted."""

import json
from contextlib import nullcontext
from unittest.mock import AsyncMock

import pytest

from thinkserve.bench.tuning import sweep
from thinkserve.bench.tuning.grid import LATENCIES
from thinkserve.cli import main
from thinkserve.client.openai_api import Model


class ScriptedServer:
    """`loads` has, for each `max_num_seqs`, the throughput and latency of its runs in turn."""

    summary = None

    def __init__(self, loads):
        self.config = {"max_num_seqs": 8, "policy": "fcfs"}
        self.loads = {size: list(runs) for size, runs in loads.items()}

    def get_scheduler(self):
        return {"config": dict(self.config), "bounds": dict(self.config), "replicas": []}

    def set_scheduler(self, change):
        self.config |= change
        return self.get_scheduler()

    def reset_prefix_cache(self):
        return {}

    def run(self, _):
        speed, latency = self.loads[self.config["max_num_seqs"]].pop(0)
        return {"output_tokens_per_s": speed, "failed": 0, **dict.fromkeys(LATENCIES, latency)}


@pytest.fixture
def swept(monkeypatch, tmp_path):
    def run(loads, *words):
        server = ScriptedServer(loads)
        model = Model("a/model", "a/model", 512)
        monkeypatch.setattr(sweep, "AdminClient", lambda *_, **__: nullcontext(server))
        monkeypatch.setattr(sweep, "find_model", AsyncMock(return_value=model))
        monkeypatch.setattr(sweep, "ServeLoad", lambda _: server)
        flags = ["--target=p99_ttft_ms=50", "--apply", f"--output={tmp_path}"]
        code = main(["bench", "sweep", *words, *flags])
        assert not any(server.loads.values())
        result = json.loads((tmp_path / "sweep.json").read_text())
        return code, server.config["max_num_seqs"], result

    return run


@pytest.mark.parametrize(
    ("baseline", "point", "kept", "said"),
    [
        ([(100, 40), (100, 40)], (120, 45), 4, "+20.0% against the baseline."),
        ([(100, 40), (100, 40)], (80, 10), 8, "Keep the settings in force"),
        ([(100, 40), (100, 40)], (102, 40), 8, "more than 3% faster"),
        ([(100, 40), (100, 40)], (200, 60), 8, "Keep the settings in force"),
        ([(50, 90), (100, 40)], (90, 40), 8, "gave 50.0 to 100.0 tokens/s"),
        ([(100, 60), (100, 60)], (80, 40), 4, "-20.0% against the baseline, which misses a target"),
    ],
    ids=["faster", "slower", "within noise", "off target", "cold first run", "baseline off target"],
)
def test_a_point_is_applied_only_if_it_beats_the_baseline(
    swept, capsys, baseline, point, kept, said
):
    code, in_force, result = swept({8: baseline, 4: [point]}, "max_num_seqs=4")
    assert (code, in_force) == (0, kept)
    assert (result["best"], result["applied"]) == ({"max_num_seqs": kept}, kept == 4)
    assert result["baseline"]["output_tokens_per_s"] == 100
    assert said in capsys.readouterr().out


def test_a_point_with_the_settings_in_force_is_one_more_run_of_the_baseline(swept):
    loads = {8: [(100, 40), (120, 40), (100, 40)], 4: [(110, 40)]}
    _, in_force, result = swept(loads, "max_num_seqs=4,8")
    assert (in_force, result["applied"], len(result["baseline_runs"])) == (8, False, 3)


def test_the_margin_can_be_lowered(swept):
    loads = {8: [(100, 40)] * 2, 4: [(101, 40)]}
    assert swept(loads, "max_num_seqs=4", "--min-gain=0")[:2] == (0, 4)


def test_nothing_changes_if_the_baseline_and_every_point_miss_the_target(swept):
    assert swept({8: [(100, 60)] * 2, 4: [(200, 60)]}, "max_num_seqs=4")[:2] == (5, 8)
