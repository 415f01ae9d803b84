"""The ranks' agreement on each step. Thresholds are 8 and 16, with graphs for 24 and 48 tokens."""

import pytest

DECODE, MIXED = (True, True), (True, False)


def test_a_graph_is_used_only_if_every_microbatch_has_a_token_on_every_rank(host):
    # The third microbatch of the 48-token graph starts after 32 tokens.
    steps = [((33, 47), DECODE), ((47, 32), DECODE), ((25, 47), DECODE)]
    for rank in host.run("agree", options={"ubatch_size": 3}, steps=steps):
        assert rank["agreed"] == [(3, "FULL", 48, False), *[(3, "NONE", 48, True)] * 2]


def test_stock_replays_a_graph_whose_third_microbatch_is_empty(host):
    for rank in host.run(
        "agree", options={"ubatch_size": 3}, steps=[((25, 47), DECODE)], ours=False
    ):
        assert rank["agreed"] == [(3, "FULL", 48, False)]


@pytest.mark.parametrize("options", [{}, {"enable_dbo": True}])
def test_counting_changes_none_of_vllms_decisions(host, options):
    steps = [
        ((light, heavy), kinds)
        for light in (2, 7, 8, 12, 15, 16, 23, 24, 25)
        for heavy in (24, 47, 64)
        for kinds in (DECODE, MIXED)
    ]
    ours, stock = (
        [rank["agreed"] for rank in host.run("agree", options=options, steps=steps, ours=ours)]
        for ours in (True, False)
    )
    assert ours == stock


@pytest.mark.parametrize("count", [2, 3])
def test_steps_are_counted_by_microbatches_and_by_reason(host, count):
    steps = [((8, 40), DECODE), ((16, 40), MIXED), ((40, 7), DECODE), *[((15, 40), MIXED)] * 3]
    for rank in host.run("agree", options={"ubatch_size": count}, steps=steps):
        assert rank["counted"] == [
            (1, "below_decode_threshold", 1),
            (1, "below_prefill_threshold", 3),
            (count, "", 2),
        ]


def test_steps_are_counted_without_microbatching(host):
    for rank in host.run("agree", options={}, steps=[((40, 40), DECODE)] * 2):
        assert rank["counted"] == [(1, "disabled", 2)]
