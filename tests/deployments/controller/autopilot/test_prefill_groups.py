"""The autopilot on a server with prefill groups."""

import asyncio
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from cluster.config import PREFILL_ENGINE
from cluster.messages import Chains
from deployments.controller.autopilot.config import AutopilotSettings
from deployments.controller.autopilot.observations import Latencies, Observation, Queued
from deployments.controller.autopilot.pilot import Pilot
from deployments.controller.autopilot.prefill_load import PrefillReport
from deployments.controller.scheduler import DesiredScheduler
from deployments.engine import autopilot, prefill_time
from scheduler_plugin.config import SchedulerReconfigure
from scheduler_plugin.step_log import Step
from tests.deployments.controller.autopilot.test_resource import ON, arrived, turn_on
from tests.deployments.controller.rig import AUTOPILOT, Rank, no_evidence
from thinkserve.commands import autopilot as command

BUSY, IDLE, DOWN = [PrefillReport(1, 3)], [PrefillReport(0.1, 0)], []
LATE = [Queued(5)] * 10
FULL_OF_PROMPTS = Step(0, 0.02, streams=8, tokens=2048, prompt_tokens=2040)
FULL_OF_CHAINS = Step(0, 0.02, streams=64, tokens=64)
LIGHT = Step(0, 0.02, streams=8, tokens=8)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.time())
    clock.time = clock.monotonic = lambda: clock.now
    for module in (autopilot, prefill_time):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
async def cluster(empty_cluster, clock):
    await empty_cluster.start_controller(prefill_scheduler={})
    await empty_cluster.start_engine("d")
    await empty_cluster.start_engine("p", deployment=PREFILL_ENGINE)
    return empty_cluster


def states_under(step, prefill, targets=ON, **seen):
    """Twenty seconds of such steps, on a rank with 64 slots and a budget of 2,048 tokens."""
    desired = DesiredScheduler(SchedulerReconfigure())
    desired.fit_to(Rank().status)
    pilot, states = Pilot(desired), []
    for now in range(20):
        observation, chains = Observation([step] * 50, **seen), {"": Chains([1000] * 8)}
        pilot.decide(now, AutopilotSettings(**targets), observation, chains, no_evidence, prefill)
        states.append(pilot.state)
    return states


@pytest.mark.parametrize(
    "step, prefill, remedy",
    [
        (FULL_OF_PROMPTS, BUSY, "busy 100% of the time. Add a prefill group."),
        (LIGHT, BUSY, "Add a prefill group."),
        (FULL_OF_PROMPTS, DOWN, "No prefill group is up"),
    ],
)
def test_a_queue_for_want_of_prefill_groups_cuts_nothing_and_names_them(step, prefill, remedy):
    states = states_under(step, prefill, queued=LATE)
    assert not any(state.cuts or state.decisions or state.hides_demand for state in states)
    assert states[-1].unmet.keys() == {"ttft_missed", "not_cutting"}
    assert remedy in states[-1].unmet["ttft_missed"]


@pytest.mark.parametrize(
    "step, prefill",
    [(FULL_OF_CHAINS, BUSY), (FULL_OF_CHAINS, DOWN), (LIGHT, DOWN), (FULL_OF_PROMPTS, IDLE)],
)
def test_any_other_queue_is_treated_as_with_no_prefill_groups(step, prefill):
    ours, usual = (states_under(step, each, queued=LATE)[-1] for each in (prefill, None))
    assert ours.cuts
    assert (ours.cuts, ours.unmet) == (usual.cuts, usual.unmet)


@pytest.mark.parametrize(
    "prefill, remedy", [(BUSY, "Add a prefill group."), (IDLE, "the prompts themselves")]
)
def test_prompts_that_are_away_miss_the_target_and_move_nothing(prefill, remedy):
    last = states_under(LIGHT, prefill, away_s=[5, 6])[-1]
    assert (last.observed.ttft_ms, last.observed.queued, last.decisions) == (6000, 0, ())
    assert remedy in last.unmet["ttft_missed"]


def test_streams_that_overflowing_prompts_slow_down_name_the_prefill_groups():
    slow = FULL_OF_PROMPTS._replace(seconds=0.5)
    assert "Add a prefill group." in states_under(slow, BUSY)[-1].unmet["itl_missed"]
    assert "prefill group" not in states_under(slow, IDLE)[-1].unmet["itl_missed"]


def test_one_long_prompt_among_many_quick_requests_is_not_the_percentile():
    seen = Observation(first_tokens_s=[0.1] * 50, away_s=[9])
    assert Latencies().add(0, seen).ttft_ms == 100


async def test_time_away_counts_for_the_first_token_but_not_as_a_wait_in_the_queue(clock):
    rank, request = Rank(), arrived("long", 0)
    request.core.arrival_time = clock.now
    with rank.autopilot.expecting(request):
        clock.now += 1
        with rank.autopilot.away("long"):
            clock.now += 8
            seen = await rank.autopilot.observe()
            assert (seen.queued, seen.away_s) == ([], [pytest.approx(9)])
        rank.queued = ["long"]
        seen = await rank.autopilot.observe()
        assert ([each.waited_s for each in seen.queued], seen.away_s) == ([pytest.approx(1)], [])
        rank.autopilot.note_token("long")
    assert (await rank.autopilot.observe()).first_tokens_s == [pytest.approx(9)]


async def test_itl_ms_lowers_only_the_limits_of_the_ranks_that_decode(cluster):
    await turn_on(cluster)
    slots = {name: rank.status.config.max_num_seqs for name, rank in cluster.ranks.items()}
    assert slots == {"d": 16, "p": 64}


async def test_how_busy_prefill_ranks_are_is_shown_without_background_work(cluster, clock, capsys):
    computing = cluster.ranks["p"].prefill_time.computing
    with ExitStack() as streams:
        streams.enter_context(computing(arrived("flex", 0, is_background=True)))
        clock.now += 3
        for name in "ab":
            streams.enter_context(computing(arrived(name, 0)))
        clock.now += 1
        state = await turn_on(cluster)
    assert state["observed"]["prefill"] == {"ranks": 1, "busy": 0.25, "prompts": 2}
    command._show(state)
    assert "Prefill ranks: 1. Busy: 25%. Prompts: 2." in capsys.readouterr().out


async def test_it_goes_on_deciding_while_a_prefill_rank_hangs(cluster, capsys):
    cluster.ranks["p"].prefill_time.observe_prefills = asyncio.Event().wait
    await turn_on(cluster)
    state = await cluster.state(AUTOPILOT)
    assert (state["limits"]["max_num_seqs"], state["observed"]["prefill"]["ranks"]) == (16, 0)
    command._show(state)
    assert "No prefill group is up." in capsys.readouterr().out
