"""Tenants and background work on vLLM's real schedulers."""

from collections import Counter

import pytest

from scheduler_plugin.hints import Lane
from scheduler_plugin.patches import sharing
from scheduler_plugin.shares import Account
from tests.scheduler_plugin.rig import BLOCK
from tests.scheduler_plugin.test_side_requests import free_blocks

HEAVY, LIGHT, BATCH = Account("heavy"), Account("light"), Account(is_background=True)
POLICIES = pytest.mark.parametrize("policy", ["fcfs", "priority", "deadline"])
LIMITS = pytest.mark.parametrize(
    "limit", [{"max_num_seqs": 8}, {"max_num_seqs": 32, "blocks": 25}], ids=["slots", "cache"]
)


def flooded(rig, account=HEAVY, **fields):
    rig.add_many("flood", 40, prompt=40, tokens=60, account=account, **fields)
    rig.step(5)
    return rig


def tokens_by_owner(rig):
    tokens = Counter()
    for name, count in rig.generated.items():
        tokens[name.rstrip("0123456789")] += count
    return tokens


@POLICIES
@LIMITS
@pytest.mark.parametrize("flood", [HEAVY, BATCH], ids=["tenant", "background"])
def test_a_light_tenant_starts_at_once_however_urgent_the_flood(make_rig, policy, limit, flood):
    rig = make_rig(**limit)
    rig.change(policy=policy)
    flooded(rig, flood, priority=-9, deadline=0.0)
    rig.add("light", prompt=40, tokens=60, priority=9, account=LIGHT)
    rig.step(3)
    assert rig.generated["light"] and not rig.finished


@POLICIES
@LIMITS
def test_a_light_tenant_never_pauses_and_the_flood_loses_no_token(make_rig, policy, limit):
    rig = flooded(make_rig(**limit), priority=-9)
    rig.change(policy=policy)
    light = rig.add("light", prompt=20, tokens=60, priority=9, account=LIGHT)
    rig.drain()  # The rig checks that each request reads the KV cache of its own tokens.
    assert light.num_preemptions == 0
    assert set(rig.generated.values()) == {60}


def test_a_stream_that_moves_here_after_a_crash_does_not_wait_for_the_flood(make_rig):
    rig = flooded(make_rig())
    rig.add("moved", lane=Lane.CONTINUATION, account=LIGHT)
    rig.step()
    assert "moved" in rig.running


def test_giving_way_is_counted_apart_and_is_no_pause_for_the_autopilot(make_rig):
    rig = flooded(make_rig())
    rig.add("light", account=LIGHT)
    rig.step(8)
    assert (rig.status.displaced, rig.preemptions) == ({"share": 1}, 0)
    assert rig.scheduler.step_log.pauses() == []


def test_the_request_that_gives_way_has_least_to_compute_again(make_rig):
    rig = make_rig()
    for name, prompt in (("a", 30), ("short", 5), ("b", 30), ("c", 30)):
        rig.add(name, prompt=prompt, account=HEAVY)
    rig.step(3)
    rig.add("light", account=LIGHT)
    rig.step()
    assert rig.running == ["a", "b", "c", "light"]


def test_priority_orders_a_tenants_own_requests(make_rig):
    rig = flooded(make_rig())
    rig.change(policy="priority")
    rig.add("later", priority=5, account=LIGHT)
    rig.add("sooner", priority=1, account=LIGHT)
    rig.run_until(lambda: "later" in rig.admitted)
    assert rig.admitted.index("sooner") < rig.admitted.index("later")


@LIMITS
def test_two_floods_get_tokens_by_their_weights(make_rig, limit):
    rig = make_rig(**limit)
    rig.add_many("one", 160, prompt=10, tokens=60, account=HEAVY)
    rig.step(5)
    rig.add_many("three", 400, prompt=10, tokens=60, account=LIGHT, weight=3)
    rig.step(2400)
    tokens = tokens_by_owner(rig)
    assert tokens["three"] / tokens["one"] == pytest.approx(3, rel=0.1)


def test_equal_floods_do_not_keep_displacing_each_other(make_rig):
    rig = flooded(make_rig(max_num_seqs=7))
    rig.add_many("other", 40, prompt=40, tokens=60, account=LIGHT)
    rig.step(500)
    assert rig.status.displaced == {"share": 3}


def test_a_tenant_pays_for_its_probes(make_rig):
    rig = make_rig(probe_slots=2)
    rig.add_many("probed", 400, tokens=8, account=HEAVY)
    rig.add_many("plain", 400, tokens=8, account=LIGHT)
    for number in range(600):
        rig.add(f"probe{number}", prompt=20, tokens=1, lane=Lane.PROBE, account=HEAVY)
        rig.step()
    tokens = tokens_by_owner(rig)
    assert tokens["plain"] > 2 * tokens["probed"]


def test_a_short_prompt_does_not_wait_for_another_tenants_long_one(make_rig):
    rig = make_rig(max_num_batched_tokens=8)
    rig.add("long", prompt=120, tokens=1, account=HEAVY)
    rig.step()
    rig.add("short", prompt=5, account=LIGHT)
    rig.step(3)
    assert rig.generated["short"] and not rig.generated["long"]
    rig.run_until(lambda: "long" in rig.finished)


def test_a_tenants_probe_does_not_wait_behind_all_of_a_floods(make_rig):
    rig = flooded(make_rig(probe_slots=1))
    rig.add_many("probe", 9, tokens=2, lane=Lane.PROBE, account=HEAVY)
    rig.add("own", tokens=2, lane=Lane.PROBE, account=LIGHT)
    rig.step()
    assert rig.running[-1] == "own"


def test_a_request_with_a_deadline_is_the_last_to_give_way(make_rig):
    rig = make_rig(max_num_seqs=2)
    rig.add("patient", prompt=30, account=HEAVY)
    rig.add("urgent", account=HEAVY, deadline=1e9)
    rig.step(3)
    rig.add("light", account=LIGHT)
    rig.step()
    assert rig.running == ["urgent", "light"]


def test_a_few_long_requests_give_way_to_more_short_ones(make_rig):
    rig = make_rig(max_num_seqs=16, blocks=3 * 7 + 3 + 1)
    rig.add_many("long", 3, prompt=97, tokens=15, account=HEAVY)
    rig.add_many("short", 3, prompt=1, tokens=15, account=LIGHT)
    rig.step(4)
    assert free_blocks(rig) == 0
    rig.add("fourth", prompt=1, account=Account("third"))
    rig.step(3)
    assert rig.generated["fourth"] and not rig.finished


def test_a_prompt_of_half_the_cache_neither_empties_the_rank_nor_blocks_it(make_rig):
    rig = make_rig(max_num_seqs=16, blocks=13)
    rig.add_many("flood", 100, prompt=1, tokens=15, account=HEAVY)
    rig.step(2)
    rig.add("huge", prompt=110, tokens=2, account=Account("huge"))
    rig.step(2)
    assert not rig.status.displaced
    rig.add("light", prompt=1, tokens=5, account=LIGHT)
    rig.step(3)
    assert rig.generated["light"]
    rig.run_until(lambda: "huge" in rig.finished)
    assert len(rig.finished) < 50


class TestBackground:
    def test_one_that_moves_here_takes_no_slot_from_a_client(self, make_rig):
        rig = flooded(make_rig(), BATCH)
        rig.add("moved", lane=Lane.CONTINUATION, account=BATCH)
        chats = rig.add_many("chat", 4)
        rig.step()
        assert rig.running == chats

    def test_it_gives_up_every_slot_and_comes_back(self, make_rig):
        rig = flooded(make_rig(), BATCH)
        chats = rig.add_many("chat", 6, tokens=5)
        rig.step()
        assert rig.running == chats[:4]
        assert (rig.status.background_running, rig.status.background_waiting) == (0, 40)
        rig.drain()
        assert rig.admitted.index(chats[-1]) < rig.admitted.index("flood4")
        assert tokens_by_owner(rig) == {"flood": 40 * 60, "chat": 6 * 5}

    def test_it_is_no_stream_for_the_autopilot(self, make_rig):
        rig = flooded(make_rig(), BATCH)
        rig.add("chat")
        rig.step(5)
        last = rig.scheduler.step_log.take(max_age_s=60)[-1]
        assert (last.streams, last.background, rig.scheduler.step_log.pauses()) == (1, 3, [])

    def test_it_keeps_to_a_limit_until_that_lapses(self, make_rig, monkeypatch):
        rig = flooded(make_rig(), BATCH)
        rig.scheduler.limit_background(1)
        rig.step(3)
        assert len(rig.running) == 1
        monkeypatch.setattr(sharing, "_BACKGROUND_LEASE_S", 0)
        rig.scheduler.limit_background(1)
        rig.step(3)
        assert len(rig.running) == 4

    def test_it_goes_first_when_the_limit_on_requests_falls(self, make_rig):
        rig = make_rig()
        rig.add_many("batch", 2, account=BATCH)
        chats = rig.add_many("chat", 2)
        rig.step(2)
        rig.change(max_num_seqs=2)
        rig.step()
        assert rig.running == chats


@pytest.mark.parametrize("flood", [HEAVY, BATCH], ids=["tenant", "background"])
@pytest.mark.parametrize(
    "limit", [{"max_num_seqs": 8}, {"max_num_seqs": 32, "blocks": 17}], ids=["slots", "cache"]
)
def test_a_flood_gives_way_to_a_prompt_whose_blocks_are_loaded(make_rig, limit, flood):
    rig = make_rig(remote_kv=True, **limit)
    rig.add_many("flood", 8, prompt=BLOCK, account=flood)
    rig.step(3)
    rig.add("light", prompt=2 * BLOCK, account=LIGHT)
    rig.step(10)
    assert rig.generated["light"] and not rig.finished
