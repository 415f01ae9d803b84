"""`ttft_ms`: which cut follows from which queue."""

import math
from dataclasses import replace
from itertools import groupby, pairwise

import pytest

from cluster.control.autopilot.ladder import Ladder
from cluster.control.autopilot.observations import p90
from cluster.messages import Chains, Cut
from thinkserve.bench.autopilot import surge

TARGET_S = 10
LENGTHS = range(500, 20_001, 500)


def cuts(ladder, seconds, wait_s, lengths=LENGTHS, cut=0, max_effort="heavy", start=0):
    """The cuts in turn, while five requests wait. Chains stop growing at the cap."""
    found = []
    for now in range(start, start + seconds):
        thinking = [min(each, ladder.cut.thinking_cap or each) for each in lengths]
        queued_s = [wait_s] * 5 if wait_s else []
        ladder.follow(now, queued_s, Chains(thinking, cut), TARGET_S, max_effort)
        found.append(ladder.cut)
    return [cut for cut, _ in groupby(found)]


@pytest.mark.parametrize(
    ("max_effort", "lowest"), [("light", 8192), ("medium", 2048), ("heavy", 128)]
)
def test_thresholds_come_first_and_then_caps_down_to_max_effort(max_effort, lowest):
    found = cuts(Ladder(), 300, wait_s=20, max_effort=max_effort)
    caps = [cut.thinking_cap for cut in found if cut.thinking_cap]
    assert found[0] == Cut("light")
    assert found[-len(caps) - 1] == replace(found[-1], thinking_cap=None)
    assert all(0.7 <= lower / higher < 1 for higher, lower in pairwise(caps))
    assert (found[-1].effort, found[-1].thinking_cap) == (max_effort, lowest)


@pytest.mark.parametrize(
    "case",
    [
        {"wait_s": 20, "max_effort": None},
        {"wait_s": 0.8},
        {"wait_s": 0},
        {"wait_s": 20, "lengths": ()},
        {"wait_s": 20, "cut": 5},
    ],
    ids=["not allowed", "a short wait", "no queue", "nothing to cut", "enough are cut"],
)
def test_thinking_is_left_alone(case):
    assert cuts(Ladder(), 60, **case) == [Cut()]


def test_a_few_starved_requests_among_many_served_cut_nothing():
    ladder = Ladder()
    ladder.follow(0, [60] * 5, Chains(LENGTHS), TARGET_S, "heavy", served=50)
    assert ladder.cut == Cut()


def test_the_first_cap_frees_as_many_slots_as_are_still_needed():
    assert cuts(Ladder(), 7, wait_s=20, cut=2)[-1] == Cut("heavy", 19_000, confidence=0.5)


@pytest.mark.parametrize(
    ("wait_s", "lowest"),
    [(29, None), (31, 4096), (119, 4096), (121, 2048), (239, 2048), (241, 128)],
)
def test_the_longer_the_wait_the_lower_the_cap_may_go(wait_s, lowest):
    ladder = Ladder()
    for now in range(300):
        ladder.follow(now, [wait_s], Chains([ladder.cut.thinking_cap or 9000]), 300, "heavy")
    assert ladder.cut.thinking_cap == lowest


def test_a_short_queue_gets_the_effort_back_step_by_step():
    ladder = Ladder()
    capped = cuts(ladder, 20, wait_s=20)[-1]
    found = cuts(ladder, 600, wait_s=0.8, start=20)
    assert found[:2] == [capped, replace(capped, thinking_cap=int(1.1 * capped.thinking_cap))]
    assert found[-4:] == [Cut("heavy"), Cut("medium"), Cut("light"), Cut()]


def test_all_the_effort_is_back_two_seconds_after_the_queue_has_cleared():
    ladder = Ladder()
    cuts(ladder, 60, wait_s=20)
    assert cuts(ladder, 2, wait_s=0, start=60)[-1] == Cut()


def test_a_lower_max_effort_applies_at_once():
    ladder = Ladder()
    cuts(ladder, 60, wait_s=20)
    assert cuts(ladder, 1, wait_s=20, max_effort="light", start=60) == [Cut()]


def test_a_surge_is_held_on_both_targets_and_asks_for_a_group_meanwhile():
    samples = surge.run(seed=1)
    during = [sample.state for sample in samples if 500 < sample.at_s < 900]
    assert max(state.observed.ttft_ms for state in during) <= surge.TARGETS.ttft_ms
    assert p90([state.observed.itl_ms for state in during]) <= surge.TARGETS.itl_ms
    assert all(state.hides_demand for state in during)
    caps = sorted(state.cut.thinking_cap or math.inf for state in during)
    assert caps[len(caps) * 9 // 10] < 2 * caps[len(caps) // 10]
    assert (samples[-1].state.cut, samples[-1].state.hides_demand) == (Cut(), False)
