"""The choice of a rank by what it holds, with reports that do not change meanwhile."""

from collections import Counter
from contextlib import ExitStack

import pytest

from cluster.messages import RankRoom
from cluster.routing.balance import Balancer, KnownRank
from cluster.routing.load import Load
from cluster.routing.prefixes import NO_MATCH, Match
from scheduler_plugin.hints import Lane
from scheduler_plugin.shares import NO_TENANT, Account

FLEX, FLOOD = Account(is_background=True), Account("flood")


def rank(name, held=0, *, running=(), queued=(), match=NO_MATCH, probes=0, **room):
    """Another pool has a request there for each account in `running`, and in `queued`."""
    load = Load()
    for account in running:
        load.add("other", 0, account).__enter__().note_prefilled()
    for account in queued:
        load.add("other", 1000, account).__enter__()
    for _ in range(probes):
        load.add("other", 0, lane=Lane.PROBE).__enter__()
    room = {"slots": 256, "capacity": 1_000_000, "held": held} | room
    return KnownRank(name, load.report(RankRoom(**room)), match)


def chosen(*ranks, account=NO_TENANT, prompt=100):
    """Every rank that a request may go to, as ties rotate."""
    balancer = Balancer("own")
    return {balancer.choose(ranks, account, prompt).id for _ in ranks}


def burst(ranks, count, prompt=100, pools=1):
    balancers, taken = [Balancer(str(n)) for n in range(pools)], Counter()
    with ExitStack() as stack:
        for n in range(count):
            balancer = balancers[n % pools]
            name = balancer.choose(ranks, NO_TENANT, prompt).id
            stack.enter_context(balancer.sent.add(name, prompt))
            taken[name] += 1
    return taken


def test_a_few_long_chains_outweigh_more_short_ones():
    long, short = (
        rank("long", 80_000, running=[FLOOD] * 4),
        rank("short", 4000, running=[FLOOD] * 8),
    )
    assert chosen(long, short) == {"short"}


@pytest.mark.parametrize("pools", [1, 4])
def test_a_burst_spreads_though_one_rank_holds_far_less(pools):
    ranks = [rank("light", 250_000), *(rank(name, 300_000) for name in "abc")]
    taken = burst(ranks, 160, pools=pools)
    assert len(taken) == 4
    assert max(taken.values()) <= 44


@pytest.mark.parametrize(
    "full",
    [
        {"held": 17_000},
        {"held": 10_000, "preempted": 7000},
        {"held": 10_000, "queued": [FLOOD] * 7},
        {"held": 15_000, "running": [FLOOD] * 8},
        {"running": [FLOOD] * 2, "slots": 2},
    ],
    ids=["blocks", "preempted", "queued", "no room to grow", "slots"],
)
def test_a_rank_with_room_wins_over_a_lighter_one_that_has_the_prompt_cached(full):
    home = rank("home", capacity=20_000, match=Match(3840), **full)
    busy = rank("busy", 500_000, running=[FLOOD] * 200)
    assert chosen(home, busy, prompt=4000) == {"busy"}
    assert chosen(home, busy._replace(report=home.report), prompt=4000) == {"home"}


def test_a_rank_where_the_request_can_start_wins_over_one_where_it_cannot():
    tight = rank("tight", 95_000, capacity=100_000, running=[FLOOD] * 50)
    assert chosen(tight, rank("full", 9000, capacity=10_000), prompt=2000) == {"tight"}


def test_a_pool_counts_its_own_prompts_against_the_room_before_any_report():
    ranks = [rank("small", capacity=10_000), rank("busy", 500_000, running=[FLOOD] * 200)]
    assert burst(ranks, 10, prompt=4000) == {"small": 2, "busy": 8}


def test_a_system_prompt_that_is_held_already_needs_no_more_room():
    holder = rank("holder", 60_000, capacity=80_000, match=Match(50_000, prompts=9))
    other = rank("other", 500_000, running=[FLOOD] * 200)
    assert chosen(holder, other, prompt=51_000) == {"holder"}


def test_probes_take_no_slot():
    probed = rank("probed", running=[FLOOD], probes=4, slots=2)
    assert chosen(probed, rank("busy", running=[FLOOD] * 20)) == {"probed"}


def test_flex_work_repels_only_flex_work():
    flex = {"running": [FLEX] * 256, "queued": [FLEX] * 500, "background_held": 1_000_000}
    ranks = rank("flex", 1_000_000, **flex), rank("ordinary", 500, running=[FLOOD])
    assert chosen(*ranks) == {"flex"}
    assert chosen(*ranks, account=FLEX) == {"ordinary"}
    assert chosen(ranks[0], rank("idle")) == {"idle"}


def test_a_flood_on_every_rank_leaves_a_light_tenant_with_its_cached_prompt():
    flood = {"running": [FLOOD] * 256, "queued": [FLOOD] * 100}
    ranks = rank("home", 900_000, match=Match(256), **flood), rank("other", 500_000, **flood)
    assert chosen(*ranks, account=Account("light"), prompt=300) == {"home"}


def test_a_load_is_empty_again_once_its_requests_have_ended():
    load = Load()
    with load.add("a", 10), load.add("a", 0, FLEX, Lane.PROBE), load.add("b", 5) as share:
        share.note_prefilled()
    assert load.report() == Load().report()
