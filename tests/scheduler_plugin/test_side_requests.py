"""What probes and continuations compute, and what becomes of them when the KV cache is full."""

from types import SimpleNamespace

import pytest
from vllm.multimodal.inputs import PlaceholderRange

from scheduler_plugin.hints import NO_ROOM, NOT_CACHED, Lane
from scheduler_plugin.pacing import BEAT, Pacing
from tests.scheduler_plugin.rig import BLOCK, live_rig

POLICIES = pytest.mark.parametrize("policy", ["fcfs", "priority"])


def with_a_chain(rig, tokens=50):
    rig.add("chain", prompt=10, tokens=100)
    rig.run_until(lambda: rig.generated["chain"] >= tokens)
    return rig


def sizes_of(rig, name, steps):
    return [rig.step().num_scheduled_tokens.get(name, 0) for _ in range(steps)]


def free_blocks(rig):
    return rig.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("lane", [Lane.PROBE, Lane.CONTINUATION])
@pytest.mark.parametrize("at", [3 * BLOCK - 1, 3 * BLOCK, 3 * BLOCK + 1, 3 * BLOCK + 9])
def test_a_branch_computes_only_what_its_parent_has_not(make_rig, window, lane, at):
    rig = with_a_chain(make_rig(window=window))
    rig.branch("branch", "chain", at, suffix=5, lane=lane)
    assert sizes_of(rig, "branch", 1) == [5]
    rig.drain()  # The rig checks that neither of them reads what the other wrote.


def test_thinking_that_resumes_takes_its_cache_and_its_slot_back_from_the_draft(make_rig):
    rig = with_a_chain(make_rig(max_num_seqs=1), tokens=12)
    rig.add("queued", prompt=10)
    rig.branch("draft", "chain", 20, suffix=2, tokens=40, lane=Lane.TAKEOVER)
    rig.step(4)
    rig.branch("thinking", "draft", 20, suffix=0, lane=Lane.TAKEOVER)
    assert sizes_of(rig, "thinking", 1) == [1]
    rig.drain()
    assert rig.admitted == ["chain", "draft", "thinking", "queued"]


@POLICIES
@pytest.mark.parametrize(("lane", "victim"), [(Lane.CONTINUATION, "old"), (Lane.TAKEOVER, "new")])
def test_thinking_that_resumes_is_preempted_like_any_other(make_rig, policy, lane, victim):
    rig = make_rig(blocks=7)
    rig.change(policy=policy)
    requests = {"old": rig.add("old", prompt=17, tokens=60)}
    with_a_chain(rig, tokens=5)
    requests["new"] = rig.branch("new", "chain", 12, suffix=2, tokens=60, lane=lane)
    rig.drain()
    assert [name for name, each in requests.items() if each.num_preemptions] == [victim]


@pytest.mark.parametrize(("image_end", "computed"), [(BLOCK + 4, 2), (BLOCK + 5, 6)])
def test_a_branch_leaves_its_parents_prompt_anywhere_but_inside_an_image(
    make_rig, image_end, computed
):
    rig = make_rig()
    parent = rig.add("parent", prompt=BLOCK + 8)
    rig.step(3)
    parent.mm_features = [SimpleNamespace(mm_position=PlaceholderRange(0, image_end))]
    child = rig.branch("branch", "parent", BLOCK + 4, suffix=2, lane=Lane.PROBE)
    cached = rig.scheduler._get_local_prefix_cache_hit(child)[1]
    assert child.num_tokens - cached == computed


def test_a_probe_takes_nothing_from_a_parent_whose_tokens_differ(make_rig):
    rig = with_a_chain(make_rig())
    rig.add("probe", prompt=40, lane=Lane.PROBE, parent="chain")
    assert sizes_of(rig, "probe", 1) == [40]


def test_a_probe_that_would_compute_too_much_is_refused_before_it_starts(make_rig):
    rig = with_a_chain(make_rig())
    rig.branch("cheap", "chain", 40, suffix=6, lane=Lane.PROBE, max_prefill=6)
    rig.branch("dear", "chain", 40, suffix=7, lane=Lane.PROBE, max_prefill=6)
    rig.step(2)
    assert (rig.admitted, rig.refused) == (["chain", "cheap"], {"dear": NOT_CACHED})


def test_a_probe_that_finds_no_blocks_is_refused_at_once(make_rig):
    rig = with_a_chain(make_rig(blocks=5))
    assert free_blocks(rig) == 0
    rig.branch("probe", "chain", 50, lane=Lane.PROBE)
    rig.step(2)
    assert rig.refused == {"probe": NO_ROOM}


def test_a_probe_that_finds_no_slot_is_refused_in_the_end(make_rig):
    rig = with_a_chain(make_rig(max_num_seqs=1), tokens=10)
    rig.branch("probe", "chain", 15, lane=Lane.PROBE)
    rig.run_until(lambda: rig.refused)
    assert (rig.refused, rig.finished) == ({"probe": NO_ROOM}, ["probe"])


@POLICIES
def test_a_probe_loses_its_blocks_before_any_client_does(make_rig, policy):
    rig = with_a_chain(make_rig(blocks=8), tokens=30)
    rig.change(policy=policy)
    rig.branch("probe", "chain", 33, suffix=1, tokens=40, lane=Lane.PROBE)
    rig.step()
    late = rig.add("late", prompt=1, tokens=20, priority=9)
    rig.step()
    assert (rig.running, free_blocks(rig)) == (["chain", "probe", "late"], 2)
    rig.run_until(lambda: "late" in rig.finished)
    assert (rig.refused, late.num_preemptions, rig.preemptions) == ({"probe": NO_ROOM}, 0, 0)


def test_an_answer_gets_blocks_that_a_connector_keeps_while_a_step_is_out():
    rig = live_rig(blocks=7, async_scheduling=True)
    rig.scheduler.defer_block_free = True
    with_a_chain(rig, tokens=40).add("other", prompt=17, tokens=70)
    rig.step()
    rig.branch("answer", "chain", 49, suffix=3, tokens=40, lane=Lane.CONTINUATION)
    assert 3 in sizes_of(rig, "answer", 4)


@POLICIES
def test_an_answer_does_not_wait_for_blocks(make_rig, policy):
    rig = with_a_chain(make_rig(blocks=7), tokens=40)
    rig.change(policy=policy)
    rig.add("other", prompt=17, tokens=70)
    rig.step()
    assert free_blocks(rig) == 0
    answer = rig.branch("answer", "chain", 49, suffix=3, tokens=40, lane=Lane.CONTINUATION)
    assert 3 in sizes_of(rig, "answer", 2)
    rig.drain()
    assert (rig.finished, answer.num_preemptions) == (["answer", "other"], 0)


def test_a_draft_in_a_full_cache_computes_a_block_again_and_preempts_nobody(make_rig):
    rig = with_a_chain(make_rig(blocks=7), tokens=40)
    other = rig.add("other", prompt=17, tokens=10)
    rig.step()
    assert free_blocks(rig) == 0
    rig.branch("draft", "chain", 49, suffix=3, tokens=5, lane=Lane.TAKEOVER)
    assert sum(sizes_of(rig, "draft", 2)) == 49 % BLOCK + 3
    rig.drain()
    assert other.num_preemptions == 0


def test_an_answer_preempts_no_request_that_is_more_urgent(make_rig):
    rig = with_a_chain(make_rig(blocks=7), tokens=40)
    rig.change(policy="priority")
    urgent = rig.add("urgent", prompt=17, tokens=10, priority=-1)
    rig.step()
    rig.branch("answer", "chain", 49, suffix=3, tokens=5, lane=Lane.CONTINUATION)
    rig.drain()
    assert (rig.finished, urgent.num_preemptions) == (["urgent", "answer"], 0)


def test_the_cache_can_be_reset_while_an_answer_holds_its_parents_blocks(make_rig):
    rig = with_a_chain(make_rig())
    rig.branch("answer", "chain", 40, suffix=3, lane=Lane.CONTINUATION)
    assert rig.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert sizes_of(rig, "answer", 1) == [43]


def test_a_long_prompt_leaves_a_token_for_each_probe(make_rig):
    rig = with_a_chain(make_rig(probe_slots=1, max_num_batched_tokens=16), tokens=10)
    rig.add("long", prompt=120)
    rig.step()
    rig.branch("probe", "chain", 15, suffix=4, lane=Lane.PROBE)
    assert rig.step().num_scheduled_tokens == {"chain": 1, "long": 14, "probe": 1}
    assert sizes_of(rig, "probe", 6) == [1] * 6


@pytest.mark.parametrize("lane", [Lane.PROBE, Lane.CONTINUATION])
def test_in_a_group_a_short_prompt_goes_a_token_a_step(make_rig, lane):
    rig = with_a_chain(make_rig(pacing=Pacing(goes_by_token=True)), tokens=10)
    rig.branch("branch", "chain", 15, suffix=BEAT + 4, lane=lane)
    assert sizes_of(rig, "branch", BEAT + 4) == [1] * (BEAT + 4)
    rig.step(2)
    assert rig.generated["branch"]


@pytest.mark.parametrize(("goes_by_token", "suffix"), [(True, 60), (False, 5)])
def test_in_a_group_other_probes_wait_for_the_beat_and_clients_do_not(
    make_rig, goes_by_token, suffix
):
    rig = with_a_chain(make_rig(pacing=Pacing(goes_by_token)), tokens=BEAT + 2)
    rig.branch("probe", "chain", 15, suffix=suffix, lane=Lane.PROBE)
    rig.add("client", prompt=30)
    assert rig.step().num_scheduled_tokens == {"chain": 1, "client": 30}
    until_the_beat = 2 * BEAT - rig.scheduler.current_step
    assert sizes_of(rig, "probe", until_the_beat + 1) == [0] * until_the_beat + [suffix]


def test_prompt_tokens_count_as_they_are_computed_even_if_no_token_follows(make_rig):
    rig = with_a_chain(make_rig(pacing=Pacing(goes_by_token=True)), tokens=20)
    rig.branch("whole", "chain", 15, suffix=3, lane=Lane.PROBE)
    rig.branch("cancelled", "chain", 15, suffix=20, lane=Lane.PROBE)
    rig.step(7)
    rig.abort("cancelled")
    rig.drain()
    assert rig.status.probe_prefill_tokens == 3 + 7


@pytest.mark.parametrize(("is_probed", "left_free"), [(False, 0), (True, 2)])
def test_a_queue_leaves_a_few_blocks_free_only_on_an_engine_that_probes(
    make_rig, is_probed, left_free
):
    rig = with_a_chain(make_rig(blocks=8, max_num_seqs=8), tokens=1)
    if is_probed:
        rig.branch("first", "chain", 10, tokens=1, lane=Lane.PROBE)
        rig.run_until(lambda: rig.finished)
    rig.add_many("queued", 7)
    rig.step()
    assert free_blocks(rig) == left_free
    rig.branch("second", "chain", 10, suffix=2, tokens=1, lane=Lane.PROBE)
    rig.step(2)
    assert ("second" in rig.refused) != is_probed
