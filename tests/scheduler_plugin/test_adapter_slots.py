"""More adapters than `max_loras`, on vLLM's real schedulers."""

import itertools
import random

import pytest

from scheduler_plugin import adapter_slots
from scheduler_plugin.hints import Lane
from scheduler_plugin.shares import Account

OLD, NEW, OTHER = 1, 2, 3
HEAVY, LIGHT, BATCH = Account("heavy"), Account("light"), Account(is_background=True)
GRACE = 30
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(adapter_slots, "GRACE_STEPS", GRACE)


@pytest.fixture
def rig(make_rig):
    return make_rig(max_loras=1, max_num_seqs=16, probe_slots=2)


def traffic(rig, *shapes, rounds=8):
    """Each round adds a request of each shape, which outlasts the round. Returns their names."""
    names = []
    for _ in range(rounds):
        for shape in shapes:
            names.append(f"later{next(_numbers)}")
            rig.add(names[-1], **{"tokens": 50} | shape)
        rig.step(20)
    return names


def claimed(rig, **fields):
    """`waiter` has had its grace, and `first` still runs on the adapter that is in its way."""
    rig.add("first", prompt=20, tokens=100, adapter=NEW)
    rig.step()
    rig.add("waiter", tokens=10, adapter=OLD, **fields)
    rig.step(GRACE + 2)


@pytest.mark.parametrize("policy", ["fcfs", "priority", "deadline"])
@pytest.mark.parametrize("lane", [Lane.NORMAL, Lane.CONTINUATION])
def test_later_requests_do_not_keep_the_slot_for_ever(rig, policy, lane):
    rig.change(policy=policy)
    traffic(rig, {"adapter": NEW}, rounds=1)
    rig.add("waiter", tokens=10, adapter=OLD, lane=lane)
    later = traffic(rig, {"adapter": NEW})
    assert "waiter" in rig.finished
    rig.drain()
    assert {rig.generated[name] for name in later} == {50}


def test_only_the_least_used_adapter_is_drained(make_rig):
    rig = make_rig(max_loras=2, max_num_seqs=32)
    shapes = {"adapter": OTHER}, {"adapter": OTHER}, {"adapter": NEW}, {}
    traffic(rig, *shapes, rounds=2)
    rig.add("waiter", tokens=10, adapter=OLD)
    for _ in range(6):
        *kept, _, base = traffic(rig, *shapes, rounds=1)
        assert all(rig.generated[name] >= 19 for name in (*kept, base))
    assert "waiter" in rig.finished


def test_adapters_take_turns_with_full_batches(make_rig):
    rig = make_rig(max_loras=1, max_num_seqs=8, max_num_batched_tokens=64)
    for index in range(16):
        rig.add(f"r{index}", prompt=60, tokens=60, adapter=1 + index % 2)
    rig.step(20)
    assert len(rig.running) == 8


def test_a_draining_adapters_probes_and_answers_go_on(rig):
    claimed(rig)
    rig.add("later", adapter=NEW)
    rig.branch("probe", "first", 20, tokens=2, lane=Lane.PROBE, adapter=NEW)
    rig.step(5)
    rig.branch("answer", "first", 20, tokens=5, lane=Lane.CONTINUATION, adapter=NEW)
    rig.drain()
    assert rig.finished[:4] == ["probe", "answer", "waiter", "later"] and not rig.refused


def test_a_request_that_has_loaded_its_blocks_does_not_hold_them_idle(make_rig):
    rig = make_rig(max_loras=1, remote_kv=True)
    rig.add("first", tokens=100, adapter=NEW)
    rig.step()
    rig.add("waiter", adapter=OLD)
    rig.step(GRACE - 1)
    loading = rig.add("loading", prompt=40, adapter=NEW)
    rig.step()
    assert loading.num_computed_tokens and "loading" not in rig.running
    rig.step(4)
    assert "loading" in rig.running


def test_a_preempted_stream_of_a_draining_adapter_goes_on(rig):
    rig.add("paused", tokens=100, adapter=NEW, account=LIGHT)
    claimed(rig)
    rig.scheduler._displace(rig.scheduler.requests["paused"])
    rig.step(4)
    assert set(rig.running) == {"first", "paused"}


def test_more_urgent_requests_pass_the_claimant_and_others_do_not(rig):
    rig.change(policy="priority")
    claimed(rig, priority=5)
    rig.add("urgent", adapter=NEW, priority=0)
    rig.add("later", adapter=NEW, priority=5)
    rig.step(3)
    assert rig.running == ["first", "urgent"]


def test_a_claimant_that_its_own_tenant_keeps_passing_holds_up_no_other(rig):
    rig.change(policy="priority")
    claimed(rig, priority=5, account=HEAVY)
    rig.add("light", adapter=NEW, account=LIGHT)
    traffic(rig, {"adapter": NEW, "account": HEAVY}, rounds=4)
    assert "light" in rig.finished and not rig.generated["waiter"]


def test_cached_prefixes_do_not_pass_the_claimant(make_rig):
    reordering = {"cache_aware_admission_window": 8, "cache_aware_admission_threshold": 0}
    rig = make_rig(max_loras=1, max_num_seqs=16, **reordering)
    shape = {"adapter": NEW, "prompt": 40, "fill": 5}
    traffic(rig, shape, rounds=1)
    rig.add("waiter", tokens=10, adapter=OLD)
    traffic(rig, shape)
    assert "waiter" in rig.finished


def test_a_tenant_waits_for_one_batch_of_a_flood_and_not_for_all_of_it(rig):
    for index in range(100):
        rig.add(f"flood{index}", tokens=50 + index % 16 * 4, adapter=NEW, account=HEAVY)
    rig.step(5)
    rig.add("light", adapter=OLD, account=LIGHT)
    rig.run_until(lambda: rig.generated["light"])
    assert len(rig.finished) == 16


def test_a_tenant_that_is_ahead_in_its_share_gets_a_slot_too(rig):
    shapes = {"adapter": NEW, "account": LIGHT}, *[{"account": HEAVY}] * 3
    traffic(rig, *shapes, rounds=2)
    rig.add("waiter", tokens=10, adapter=OLD, account=HEAVY)
    traffic(rig, *shapes)
    assert "waiter" in rig.finished


def test_nobody_is_displaced_for_a_request_that_must_wait_for_the_claimant(make_rig):
    rig = make_rig(max_loras=1)
    claimed(rig)
    rig.add_many("base", 3)
    rig.step(2)
    rig.add("light", adapter=NEW, account=LIGHT)
    rig.step(10)
    assert not rig.scheduler.displaced


@pytest.mark.parametrize("count", [2, 40], ids=["free slots", "full batch"])
def test_background_work_gives_up_its_adapter_slot_at_once(rig, count):
    names = rig.add_many("batch", count, adapter=NEW, account=BATCH)
    rig.step(5)
    rig.add("client", adapter=OLD)
    rig.step(3)
    assert rig.generated["client"]
    rig.drain()
    assert {rig.generated[name] for name in names} == {50}


def test_background_work_that_waits_for_a_slot_holds_up_nobody(rig):
    claimed(rig, account=BATCH)
    shapes = {"adapter": NEW}, {"adapter": NEW, "account": BATCH}
    assert all(rig.generated[name] for name in traffic(rig, *shapes, rounds=4))


@pytest.mark.parametrize("remote_kv", [False, True], ids=["local", "connector"])
@pytest.mark.parametrize("seed", range(6))
def test_every_request_of_mixed_traffic_finishes_in_a_small_cache(make_rig, remote_kv, seed):
    pick = random.Random(seed).choice
    rig = make_rig(max_loras=1 + seed % 2, probe_slots=1, blocks=14, remote_kv=remote_kv)
    rig.change(policy=["fcfs", "priority", "deadline"][seed % 3])
    wanted = {}
    for index in range(60):
        name, account = f"r{index}", pick([HEAVY, HEAVY, LIGHT, BATCH])
        wanted[name], lane = pick([5, 40]), pick([*[Lane.NORMAL] * 4, Lane.CONTINUATION])
        fields = {"adapter": pick(range(4)), "priority": pick(range(3)), "account": account}
        rig.add(name, pick([4, 60]), wanted[name], lane=lane, **fields)
        rig.add(f"probe{index}", tokens=2, lane=Lane.PROBE, **fields)
        rig.step(pick([1, 1, 15]))
    rig.drain()
    assert {name: rig.generated[name] for name in wanted} == wanted
