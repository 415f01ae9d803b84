"""When a decode rank's scheduler hands a long prompt back, and what it does when it returns."""

import pytest

from scheduler_plugin.hints import NOT_CACHED
from scheduler_plugin.patches.sharing import Sharing
from scheduler_plugin.shares import Account
from tests.scheduler_plugin.rig import BLOCK, live_rig

LONG, LIMIT = 5 * BLOCK, 2 * BLOCK
SEARCH, CHAT, FLEX = Account("search"), Account("chat"), Account(is_background=True)


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def new_rig(request):
    return lambda **settings: live_rig(async_scheduling=request.param, **settings)


def add_long(rig, *names, **options):
    for name in names:
        rig.add(name, LONG, max_prefill=LIMIT, **options)


def test_an_uncached_prompt_is_handed_back_before_any_of_it_is_computed(new_rig):
    rig = new_rig()
    add_long(rig, "long")
    rig.add("short")
    rig.step(2)
    assert rig.refused == {"long": NOT_CACHED}
    assert rig.admitted == ["short"]
    assert [event.type.name for event in rig.last_output["long"].events] == ["QUEUED"]


def test_a_prompt_that_is_mostly_cached_stays(new_rig):
    rig = new_rig()
    rig.add("first", LONG - BLOCK, tokens=1, fill=7)
    rig.drain()
    add_long(rig, "second", fill=7, tokens=3)
    rig.drain()
    assert not rig.refused and rig.generated["second"] == 3


def test_a_prompt_leaves_while_another_takes_the_whole_token_budget(new_rig):
    rig = new_rig(max_num_batched_tokens=BLOCK)
    rig.add("computed here", LONG)
    rig.step()
    add_long(rig, "long")
    rig.step(2)
    assert "long" in rig.refused and not rig.generated["computed here"]


def test_no_more_prompts_leave_than_there_are_free_slots(new_rig):
    rig = new_rig(max_num_seqs=3)
    rig.add("running")
    rig.step()
    add_long(rig, *"abcde")
    rig.step(5)
    assert set(rig.refused) == {"a", "b"}
    assert rig.admitted == ["running"]


def test_no_more_prompts_leave_than_the_kv_cache_has_room_for(new_rig):
    rig = new_rig(max_num_seqs=8, blocks=2 * LONG // BLOCK + 2)
    add_long(rig, *"abcde")
    rig.step(5)
    assert set(rig.refused) == {"a", "b"}


def test_a_full_rank_has_one_prompt_away_and_admits_it_first_when_it_is_back(new_rig):
    rig = new_rig(max_num_seqs=1)
    rig.add("running")
    rig.step()
    add_long(rig, "a", "b")
    rig.add("short")
    rig.step(3)
    assert set(rig.refused) == {"a"}

    rig.add("a", LONG)
    rig.step(3)
    assert set(rig.refused) == {"a"}
    rig.abort("running")
    rig.step(2)
    assert rig.admitted == ["running", "a"]
    rig.step(2)
    assert set(rig.refused) == {"a", "b"}


def test_a_prompt_that_is_aborted_while_away_gives_its_room_to_the_next(new_rig):
    rig = new_rig(max_num_seqs=1)
    add_long(rig, "a", "b")
    rig.step(3)
    assert set(rig.refused) == {"a"}
    rig.abort("a")
    rig.step(2)
    assert set(rig.refused) == {"a", "b"}


def test_each_tenant_may_have_a_prompt_away_and_none_is_displaced_for_it(new_rig):
    rig = new_rig(max_num_seqs=2)
    rig.add_many("running", 2, account=SEARCH)
    rig.step()
    add_long(rig, "a", "b", account=SEARCH)
    add_long(rig, "c", account=CHAT)
    rig.step(4)
    assert set(rig.refused) == {"a", "c"}
    assert not rig.status.displaced


def test_a_stream_that_has_begun_is_never_handed_back(new_rig):
    rig = new_rig()
    rig.add("first", LONG, tokens=1, fill=7)
    rig.drain()
    add_long(rig, "second", fill=7, tokens=5)
    rig.step()
    assert rig.scheduler.reset_prefix_cache(reset_running_requests=True)
    rig.drain()
    assert not rig.refused and rig.generated["second"] == 5


def test_a_prompt_that_is_back_passes_one_that_cannot_leave(new_rig):
    """Its other choices stay away until it has run, and they hold the room that the head needs."""
    rig = new_rig(max_num_seqs=3)
    rig.change(policy="priority")
    add_long(rig, "choice 0", "choice 1", "choice 2", priority=1)
    rig.step(2)
    add_long(rig, "urgent 0", "urgent 1", "urgent 2")
    rig.add("choice 0", LONG, priority=1)
    rig.step(4)
    assert "urgent 2" not in rig.refused
    assert rig.admitted == ["choice 0"]


def test_a_prompt_that_is_back_stays_behind_a_more_urgent_one_that_can_start(new_rig):
    rig = new_rig(max_num_seqs=1)
    rig.change(policy="priority")
    add_long(rig, "long", priority=1)
    rig.step(2)
    rig.add("long", LONG, priority=1)
    rig.add("urgent")
    rig.step(2)
    assert rig.admitted == ["urgent"]


def test_the_room_of_background_work_counts_as_free(new_rig):
    rig = new_rig(max_num_seqs=3, blocks=3 * LONG // BLOCK + 2)
    rig.add_many("flex", 3, prompt=LONG - 8, account=FLEX)
    rig.run_until(lambda: len(rig.generated) == 3)
    add_long(rig, *"abcd")
    rig.step(2)
    assert set(rig.refused) == {"a", "b"}


def test_background_prompts_leave_only_within_their_limit(new_rig):
    rig = new_rig()
    rig.scheduler.limit_background(0)
    add_long(rig, *"abc", account=FLEX)
    rig.step(3)
    assert not rig.refused
    rig.scheduler.limit_background(2)
    rig.step(3)
    assert set(rig.refused) == {"a", "b"}


def test_a_background_prompt_stays_while_others_take_every_slot(new_rig):
    rig = new_rig(max_num_seqs=1)
    rig.add_many("ordinary", 3, tokens=3)
    add_long(rig, "flex", account=FLEX)
    rig.run_until(lambda: "ordinary2" in rig.admitted)
    assert not rig.refused
    rig.run_until(lambda: rig.refused)


@pytest.mark.parametrize(
    ("lacks_state", "is_prefilled", "blocks"), [(True, True, 3), (False, True, 4), (True, False, 4)]
)
def test_a_block_is_left_to_read_if_only_a_hybrid_models_state_was_evicted(
    monkeypatch, lacks_state, is_prefilled, blocks
):
    def look_up(scheduler, request, most):
        return None, most // BLOCK * BLOCK, 0, lacks_state

    rig = live_rig()
    request = rig.add("back", LONG)
    request.kv_transfer_params = {"do_remote_prefill": is_prefilled, "remote_num_tokens": 4 * BLOCK}
    monkeypatch.setattr(Sharing, "_get_local_prefix_cache_hit", look_up)
    assert rig.scheduler._get_local_prefix_cache_hit(request, LONG - 1)[1] == blocks * BLOCK
