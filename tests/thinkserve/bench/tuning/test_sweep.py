import json
import signal

import pytest

from thinkserve.bench.tuning.serve_load import ServeLoad
from thinkserve.cli import main

LOAD = ["--num-prompts=4", "--input-len=16", "--output-len=4"]


@pytest.fixture
def original(server):
    config = server.admin.get_scheduler()["config"]
    yield config
    server.admin.set_scheduler(config)


@pytest.fixture
def sweep(original, tmp_path):
    return lambda *words: main(["bench", "sweep", *LOAD, f"--output={tmp_path}", *words])


@pytest.fixture
def seen_by_load(server, monkeypatch):
    """Each rank's `max_num_seqs` whenever a load starts."""
    seen, run = [], ServeLoad.run

    def spy(*args):
        rows = server.admin.get_scheduler()["replicas"]
        seen.append([row["config"]["max_num_seqs"] for row in rows])
        return run(*args)

    monkeypatch.setattr(ServeLoad, "run", spy)
    return seen


def test_each_point_runs_under_its_settings_and_the_old_ones_return(
    sweep, server, original, seen_by_load, capsys, tmp_path
):
    assert sweep("max_num_seqs=1,9999,3", "--json") == 0

    result = json.loads(capsys.readouterr().out)
    first, refused, last = result["points"]
    in_force = [original["max_num_seqs"]] * 2
    assert seen_by_load == [in_force, [1, 1], [3, 3], in_force]
    assert "above the ceiling" in refused["refused"]
    for point in (first, last):
        assert (point["completed"], point["failed"]) == (4, 0)
        assert point["output_tokens_per_s"] * point["load_s"] == pytest.approx(4 * 4)
        assert 0 < point["p50_ttft_ms"] <= point["p99_ttft_ms"]
        assert min(point["reconfigure_s"], point["cache_reset_s"]) > 0
    assert server.admin.get_scheduler()["config"] == original
    assert json.loads((tmp_path / "sweep.json").read_text()) == result
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_apply_keeps_the_best_point(sweep, server, original, monkeypatch):
    run = ServeLoad.run

    def fastest_at_two(*args):
        is_two = server.admin.get_scheduler()["config"]["max_num_seqs"] == 2
        return run(*args) | ({"output_tokens_per_s": 1e9} if is_two else {})

    monkeypatch.setattr(ServeLoad, "run", fastest_at_two)
    assert sweep("max_num_seqs=2,3", "--target=p99_ttft_ms=1e9", "--apply") == 0
    assert server.admin.get_scheduler()["config"] == original | {"max_num_seqs": 2}


def test_apply_changes_nothing_if_no_point_meets_the_target(sweep, server, original, capsys):
    assert sweep("max_num_seqs=2", "--target=p50_ttft_ms=1e-6", "--apply") == 5
    assert "No point meets" in capsys.readouterr().out
    assert server.admin.get_scheduler()["config"] == original


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_restores_the_settings_and_keeps_the_points_so_far(
    stop, sweep, server, original, monkeypatch, capsys
):
    run = ServeLoad.run

    def stop_at_the_second_point(*args):
        if server.admin.get_scheduler()["config"]["max_num_seqs"] == 3:
            signal.raise_signal(stop)
        return run(*args)

    monkeypatch.setattr(ServeLoad, "run", stop_at_the_second_point)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    try:
        assert sweep("max_num_seqs=2,3,4", "--json") == 130
    finally:
        signal.signal(signal.SIGINT, handler)

    result = json.loads(capsys.readouterr().out)
    assert (result["complete"], len(result["points"])) == (False, 1)
    assert server.admin.get_scheduler()["config"] == original


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["max_num_seqs=2", "--apply"], "--apply needs a --target"),
        (["max_num_seqs=9999"], "refused every point"),
        (["max_num_seqs=2", "--load-options=--no-such-option"], "--no-such-option"),
        (["max_num_seqs=2", "--output-len=5000"], "context of 1024"),
    ],
)
def test_a_sweep_that_cannot_work_says_why(words, cause, sweep, server, original, capsys):
    assert sweep(*words) != 0
    assert cause in capsys.readouterr().err
    assert server.admin.get_scheduler()["config"] == original
