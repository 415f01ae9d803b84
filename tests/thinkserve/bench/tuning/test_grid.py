import pytest

from thinkserve.bench.tuning import grid
from thinkserve.errors import UserError


def point(throughput, ttft, itl=1, failed=0):
    return {grid.THROUGHPUT: throughput, "p99_ttft_ms": ttft, "p99_itl_ms": itl, "failed": failed}


def test_a_grid_is_every_combination_once():
    assert grid.parse_grid(["max-num-seqs=2,4,2", "policy=fcfs,priority"]) == [
        {"max_num_seqs": 2, "policy": "fcfs"},
        {"max_num_seqs": 2, "policy": "priority"},
        {"max_num_seqs": 4, "policy": "fcfs"},
        {"max_num_seqs": 4, "policy": "priority"},
    ]


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        (["max_num_seqs"], "Expected NAME=VALUE"),
        (["block_size=16"], "block_size is not a live setting"),
        (["max_num_seqs=4,0"], "max_num_seqs=0"),
        (["max_num_seqs=4,"], "max_num_seqs=''"),
        (["max_num_seqs=1.5"], "max_num_seqs='1.5'"),
        (["policy=fcfs", "policy=priority"], "given twice"),
    ],
)
def test_a_bad_grid_is_refused_by_name(axes, cause):
    with pytest.raises(UserError, match=cause):
        grid.parse_grid(axes)


@pytest.mark.parametrize("target", ["500", "ttft=5", "p99_ttft_ms=soon", "p99_ttft_ms=0"])
def test_a_bad_target_is_refused(target):
    with pytest.raises(UserError, match=target.partition("=")[0]):
        grid.parse_targets([target])


def test_the_front_holds_only_points_that_nothing_beats():
    quick, busy, smooth = point(10, 5, 9), point(30, 50, 9), point(9, 60, 1)
    points = [quick, busy, smooth, point(30, 51, 9), point(99, 1, failed=1), {"refused": "no"}]
    assert grid.pareto_front(points, "p99_ttft_ms") == [quick, busy]
    assert grid.pareto_front(points, "p99_ttft_ms", "p99_itl_ms") == [quick, busy, smooth]


def test_the_best_point_has_the_most_throughput_within_every_target():
    points = [point(10, 5), point(20, 40), point(30, 40, 9), point(40, 90), point(99, 1, failed=1)]
    assert grid.best_within(points, {"p99_ttft_ms": 40, "p99_itl_ms": 2}) == point(20, 40)
    assert grid.best_within(points, {"p99_ttft_ms": 4}) is None
