"""Weigh each rank by what it has to compute and by what it holds, and choose among those with room.

A step reads every KV token of its batch, and a group's ranks wait for the slowest. So the rank that
holds most sets the pace, and is also the first to preempt.
"""

import itertools
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from cluster.messages import Demand, RankLoad, RankRoom
from cluster.routing.cache_aware import Candidate, choose
from cluster.routing.load import NO_DEMAND, TOKENS_PER_REQUEST, Load
from cluster.routing.prefixes import Match
from scheduler_plugin.shares import Account

_HELD_PER_TOKEN = 3
"""This many tokens in the KV cache weigh as much as one that has yet to be computed."""
_LIGHT_SHARE = 0.95
"""Ranks that hold less than this share of the mean weigh alike. None of them sets the pace, and
pools that all preferred the very lightest would queue their prompts there."""
_HELD_PER_START = 32_768
"""What a request with no token yet takes off its rank's advantage in KV tokens.

Every pool sees the same light rank until its next report, and the requests of a burst all grow
together. So a burst soon uses the advantage up, and then spreads by the number of requests.
"""
_GROWTH_TOKENS = 256
"""A rank has room only if each of its chains can grow by this much."""
_MOST_QUEUED_BY_OTHERS = 32_768
"""A rank lets a request past other accounts' queues, so it feels no more of them than this."""
_MOST_BACKGROUND = TOKENS_PER_REQUEST // 2
"""Background work gives way, so for an ordinary request it only breaks ties."""

_NO_REPORT = RankLoad({}, {}, {})


class KnownRank(NamedTuple):
    """What a pool knows of a rank, apart from what it has sent there itself."""

    id: str
    report: RankLoad | None
    match: Match


class _Fit(IntEnum):
    ROOM = 0
    TIGHT = 1
    """The request could start, but the rank would soon have to preempt."""
    FULL = 2
    """The request would wait for a slot or for KV blocks, or take them from another."""


class _Felt(NamedTuple):
    """A rank as one request would find it."""

    fit: _Fit
    tokens: int
    """Still to compute."""
    held: int
    starting: int


class Balancer:
    """One pool's choices. It knows its own requests at once, and the rest as last reported."""

    def __init__(self, pool: str) -> None:
        self.pool = pool
        self.sent = Load()
        self._turns = itertools.count()

    def choose(self, ranks: Sequence[KnownRank], account: Account, prompt_tokens: int) -> Candidate:
        felt = [self._feel(rank, account, prompt_tokens) for rank in ranks]
        fits, _, held, _ = zip(*felt, strict=True)
        best_fit, heaviest, light = min(fits), max(held), int(_LIGHT_SHARE * sum(held) / len(held))

        def load(rank: _Felt) -> int:
            kv_tokens = max(light, rank.held) + _HELD_PER_START * rank.starting
            return rank.tokens + min(heaviest, kv_tokens) // _HELD_PER_TOKEN

        requests = self.sent.requests_of
        candidates = [
            Candidate(rank.id, load(each), rank.match, requests.get((rank.id, account), 0))
            for rank, each in zip(ranks, felt, strict=True)
            if each.fit is best_fit
        ]
        return choose(candidates, next(self._turns))

    def tokens_ahead(self, rank: KnownRank, account: Account, prompt_tokens: int) -> int | None:
        """What a rank would compute before a new prompt. None if it has no room for that."""
        felt = self._feel(rank, account, prompt_tokens)
        return None if felt.fit is _Fit.FULL else felt.tokens

    def _feel(self, rank: KnownRank, account: Account, prompt_tokens: int) -> _Felt:
        report, sent = rank.report or _NO_REPORT, self.sent
        demand = self._total(sent.ordinary.get(rank.id, NO_DEMAND), report.ordinary)
        background = self._total(sent.background.get(rank.id, NO_DEMAND), report.background)
        if account.is_background:
            demand = _sum(demand, background)
            tokens = demand.tokens
        else:
            tokens = demand.tokens + min(background.chains, _MOST_BACKGROUND)
        if report.queued:
            tokens -= _passed_by(account, report.queued)
        if (room := report.room) is None:
            return _Felt(_Fit.ROOM, tokens, 0, demand.starting)
        held = room.held if account.is_background else room.held - room.background_held
        # A cached prefix needs its blocks back, unless a running request holds them already.
        shared = min(held, rank.match.tokens) if rank.match.prompts > 1 else 0
        fit = _fit(room, demand, held + prompt_tokens - shared)
        return _Felt(fit, tokens, held, demand.starting)

    def _total(self, sent: Demand, reported: Mapping[str, Demand]) -> Demand:
        """What this pool has on a rank now, and what the others had at its last report."""
        for pool, demand in reported.items():
            if pool != self.pool:
                sent = _sum(sent, demand)
        return sent


def _sum(a: Demand, b: Demand) -> Demand:
    return Demand(a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3])


def _passed_by(account: Account, queued: Mapping[Account, int]) -> int:
    """The queued tokens that a request of `account` does not feel."""
    others = sum(
        tokens
        for other, tokens in queued.items()
        if other != account and other.is_background == account.is_background
    )
    return max(0, others - _MOST_QUEUED_BY_OTHERS)


def _fit(room: RankRoom, demand: Demand, held_with_request: int) -> _Fit:
    free = room.capacity - held_with_request - room.preempted - demand.prompt_tokens
    if free < 0 or demand.chains >= room.slots:
        return _Fit.FULL
    return _Fit.ROOM if free >= _GROWTH_TOKENS * (demand.chains + 1) else _Fit.TIGHT
