"""Split steps on two real ranks give what transformers gives."""

import pytest

from tests.support.ranks import greedy, new_prompt
from tests.support.reference import assert_greedy_matches
from tests.ubatch.cpu.conftest import DECODE_THRESHOLD, PREFILL_THRESHOLD


def requests(*lengths, max_tokens=4):
    return [(new_prompt(length), greedy(max_tokens)) for length in lengths]


def run_and_check(group, *requests_by_rank):
    """Returns the outputs, and the steps in which both ranks had work."""
    before = group.steps()
    outputs = group.generate(*requests_by_rank)
    assert_greedy_matches(group.model, outputs)
    steps = group.steps() - before
    del steps[1, "idle_rank"]  # ranks idle on for a few steps before they agree to stop
    return outputs, steps


def test_steps_split_into_the_count_given_at_start(group):
    _, steps = run_and_check(group, requests(*range(1, 10)), requests(*range(20, 28)))
    assert steps == {(3, ""): 4}


@pytest.mark.parametrize("count", range(2, 9))
def test_prefill_and_decode_steps_split_into_any_count(group, count):
    group.call("set_ubatch_count", count)
    _, steps = run_and_check(group, requests(*range(1, 10)), requests(*range(20, 28)))
    assert steps == {(count, ""): 4}


def test_one_microbatch_never_splits(group):
    group.call("set_ubatch_count", 1)
    _, steps = run_and_check(group, requests(*range(1, 10)), requests(*range(20, 28)))
    assert set(steps) == {(1, "disabled")}


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_request_cut_across_microbatches_sees_its_earlier_parts(group, count):
    group.call("set_ubatch_count", count)
    _, steps = run_and_check(group, requests(101), requests(600))
    assert steps == {(count, ""): 1, (1, "below_decode_threshold"): 3}


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("own_tokens", [1, 5])
def test_a_request_reuses_a_prefix_computed_in_the_same_step(group, count, own_tokens):
    group.call("set_ubatch_count", count)
    prefix = new_prompt(96)
    sharers = [(prefix + new_prompt(length), greedy(1)) for length in (9, own_tokens)]
    outputs, steps = run_and_check(group, sharers, requests(40, max_tokens=1))
    assert [output.num_cached_tokens for output in outputs] == [0, len(prefix), 0]
    assert steps == {(count, ""): 1}


@pytest.mark.parametrize("count", [2, 3, 4])
def test_uneven_ranks_split_without_padding(group, count):
    group.call("set_ubatch_count", count)
    heavy, light = requests(*[45] * 30), requests(*[2] * DECODE_THRESHOLD)
    _, steps = run_and_check(group, heavy, light)
    assert steps == {(count, ""): 4}


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("idle", [0, 1])
def test_a_rank_that_runs_dry_stops_the_splitting_but_still_lends_its_experts(group, count, idle):
    group.call("set_ubatch_count", count)
    work = [requests(*[6] * 8, max_tokens=2 if rank == idle else 12) for rank in range(2)]
    before = group.steps()
    _, steps = run_and_check(group, *work)
    assert steps == {(count, ""): 2}
    assert (group.steps() - before)[1, "idle_rank"] >= 10


def test_a_step_splits_at_the_thresholds_and_not_below(group):
    at = [2] * DECODE_THRESHOLD
    assert sum(at) == PREFILL_THRESHOLD
    _, steps = run_and_check(group, requests(*at), requests(*at))
    assert steps == {(3, ""): 4}

    _, steps = run_and_check(group, requests(*at), requests(*at[2:], 3))
    assert steps == {(1, "below_prefill_threshold"): 1, (1, "below_decode_threshold"): 3}


def test_a_prefill_on_one_rank_holds_every_rank_to_the_prefill_threshold(group):
    one_token_each = requests(*[1] * DECODE_THRESHOLD, max_tokens=1)
    _, steps = run_and_check(group, one_token_each, requests(50, max_tokens=1))
    assert steps == {(1, "below_prefill_threshold"): 1}


def test_ranks_told_different_counts_agree_on_the_lowest(group):
    group.call_rank(1, "set_ubatch_count", 5)
    group.call_rank(0, "set_ubatch_count", 4)
    _, steps = run_and_check(group, requests(50, max_tokens=1), requests(50, max_tokens=1))
    assert steps == {(4, ""): 1}


def test_a_count_above_a_threshold_is_refused_and_the_engine_lives_on(group):
    with pytest.raises(Exception, match="dbo_decode_token_threshold=8"):
        group.call_rank(0, "set_ubatch_count", DECODE_THRESHOLD + 1)
    _, steps = run_and_check(group, requests(50, max_tokens=1), requests(50, max_tokens=1))
    assert steps == {(3, ""): 1}
