"""The room that a rank reports for routing, on vLLM's real schedulers."""

import pytest

from cluster.routing.load import room_of
from scheduler_plugin.shares import Account
from tests.scheduler_plugin.rig import BLOCK

FLEX = Account(is_background=True)


def room(rig):
    manager = rig.scheduler.kv_cache_manager
    return room_of(rig.status, manager.usage, (manager.block_pool.num_gpu_blocks - 1) * BLOCK)


def test_a_shared_prefix_is_held_once_and_flex_work_frees_only_its_own_blocks(make_rig):
    rig = make_rig()
    rig.add("ordinary", prompt=4 * BLOCK + 1, fill=7)
    rig.step(3)
    assert room(rig)[2:] == (5 * BLOCK, 0, 0)
    rig.add_many("flex", 2, prompt=4 * BLOCK + 1, fill=7, account=FLEX)
    rig.step(3)
    assert room(rig)[2:] == (7 * BLOCK, 2 * BLOCK, 0)
    rig.drain()
    assert room(rig).held == 0


def test_blocks_that_have_left_a_sliding_window_are_not_held(make_rig):
    rig = make_rig(window=BLOCK)
    rig.add("flex", prompt=6 * BLOCK + 1, account=FLEX)
    rig.step(5)
    # Seven blocks in the full layer, and the two that the window touches in the other.
    assert room(rig).held == room(rig).background_held == 9 * BLOCK


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize("account", [Account(), FLEX], ids=["ordinary", "flex"])
def test_a_preempted_request_still_wants_its_room_unless_it_is_flex(make_rig, policy, account):
    rig = make_rig(blocks=7)
    rig.change(policy=policy)
    rig.add("first", prompt=40, account=account)
    second = rig.add("second", prompt=40, account=account)
    rig.add("not begun", prompt=40, account=account)
    rig.run_until(lambda: second.num_preemptions)
    assert room(rig).preempted == (0 if account is FLEX else second.num_tokens)
