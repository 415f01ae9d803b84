"""Ranks with LRU caches and Gateways that route to them, simulated over a trace of requests.

The keys, the index and the choice are the server's own code. Each Gateway knows its own requests
at once, and the others' as the ranks last reported them.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from cachetools import LRUCache

from cluster.messages import RankLoad, RankRoom
from cluster.routing.balance import Balancer, KnownRank
from cluster.routing.cache_aware import Candidate
from cluster.routing.load import Load, LoadShare
from cluster.routing.prefixes import NO_MATCH, PrefixIndex, PromptKeys, keys_of
from scheduler_plugin.shares import NO_TENANT, Account
from thinkserve.bench.common.step_times import PREFILL_TOKEN_S, step_seconds

BLOCK_TOKENS = 512
REPORT_PERIOD_S = 0.1
_SLOTS = 10**9


@dataclass(frozen=True, slots=True)
class TracedRequest:
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    blocks: Sequence[tuple[str, int]]
    """An id for each block of its prompt. Equal ids mean equal prefixes, of one tenant."""
    keys: PromptKeys
    account: Account


def traced(
    arrival_s: float, prompt: int, output: int, blocks: Sequence[int], account: Account = NO_TENANT
) -> TracedRequest:
    tokens = list(itertools.chain.from_iterable([block] * BLOCK_TOKENS for block in blocks))
    keys = keys_of(tokens[:prompt], account.tenant or None, None)
    salted = [(account.tenant, block) for block in blocks]
    return TracedRequest(arrival_s, prompt, output, salted, keys, account)


class _HeldTokens:
    """The KV tokens of running requests. A prompt's block counts once, however many share it."""

    def __init__(self) -> None:
        self._users: Counter[object] = Counter()
        self._at_zero = self._per_s = 0.0

    def at(self, now: float) -> int:
        return round(self._at_zero + self._per_s * now)

    def shift(self, sign: int, request: TracedRequest, first_s: float, step_s: float) -> None:
        """Add or remove a request that grows by one token a step from `first_s` on."""
        whole_blocks = request.blocks[: request.prompt_tokens // BLOCK_TOKENS]
        tokens = request.prompt_tokens
        for block in whole_blocks:
            before = self._users.pop(block, 0)
            if after := before + sign:
                self._users[block] = after
            if before and after:
                tokens -= BLOCK_TOKENS
        self._at_zero += sign * (tokens - first_s / step_s)
        self._per_s += sign / step_s


class _SimulatedRank:
    """Prefills one prompt at a time. A request decodes at the pace of the batch that it joined.

    It has slots for all, and never preempts.
    """

    def __init__(self, cache_tokens: int) -> None:
        self.running = self.prefilled = 0
        self.load, self.held = Load(), _HeldTokens()
        self._blocks: LRUCache[object, None] = LRUCache(max(1, cache_tokens // BLOCK_TOKENS))
        self._prefills_end_s = 0.0

    def serve(self, request: TracedRequest) -> tuple[float, float]:
        """The time of the request's first token, and the time between its tokens."""
        found = sum(1 for _ in itertools.takewhile(self._blocks.__contains__, request.blocks))
        for block in reversed(request.blocks):
            self._blocks[block] = None
        uncached = max(0, request.prompt_tokens - found * BLOCK_TOKENS)
        self.prefilled += uncached
        self.running += 1
        first = max(self._prefills_end_s, request.arrival_s) + uncached * PREFILL_TOKEN_S
        self._prefills_end_s = first
        return first, step_seconds(self.running, 0)


class _SimulatedGateway(Balancer):
    def __init__(self, name: str, ranks: Sequence[str], cache_tokens: int) -> None:
        super().__init__(name)
        self.indexes = {rank: PrefixIndex(cache_tokens) for rank in ranks}

    def route(
        self, request: TracedRequest, by_cache: bool, reports: Mapping[str, RankLoad]
    ) -> Candidate:
        known = [
            KnownRank(rank, reports.get(rank), index.match(request.keys) if by_cache else NO_MATCH)
            for rank, index in self.indexes.items()
        ]
        return self.choose(known, request.account, request.prompt_tokens)


class RoutingSimulation:
    """Without `by_kv`, the ranks do not report what they hold, so only requests are balanced."""

    def __init__(
        self, ranks: int, gateways: int, cache_tokens: int, by_cache: bool, by_kv: bool = True
    ) -> None:
        self._ranks = {str(rank): _SimulatedRank(cache_tokens) for rank in range(ranks)}
        self._gateways = [
            _SimulatedGateway(str(n), list(self._ranks), cache_tokens) for n in range(gateways)
        ]
        self._cache_tokens, self._by_cache, self._by_kv = cache_tokens, by_cache, by_kv
        self._held: list[tuple[int, int]] = []
        """At each report, the KV tokens of the heaviest rank and of all ranks."""
        self._unreported: list[tuple[_SimulatedGateway, str, PromptKeys]] = []
        self._reports: dict[str, RankLoad] = {}
        self._reported_at = -REPORT_PERIOD_S
        self._arrivals = itertools.count()
        # For each open request: the time of its next event, its index, and its `_life` generator.
        self._open: list[tuple[float, int, Iterator[float]]] = []

    def run(self, requests: Sequence[TracedRequest]) -> dict[str, float]:
        waits = [self._serve(each, n % len(self._gateways)) for n, each in enumerate(requests)]
        prefilled = [rank.prefilled for rank in self._ranks.values()]
        heaviest, total = map(sum, zip(*self._held, strict=True))
        return {
            "cached": 1 - sum(prefilled) / sum(each.prompt_tokens for each in requests),
            "busiest_rank": max(prefilled) * len(prefilled) / sum(prefilled),
            "heaviest_rank_kv": heaviest * len(self._ranks) / total if total else 1,
            "overfull": fmean(most > self._cache_tokens for most, _ in self._held),
            "mean_first_token_s": fmean(waits),
        }

    def _serve(self, request: TracedRequest, number: int) -> float:
        self._advance_to(request.arrival_s)
        gateway = self._gateways[number]
        chosen = gateway.route(request, self._by_cache, self._reports)
        rank, match = chosen.id, chosen.match
        if self._by_cache:
            gateway.indexes[rank].add(request.keys)
            self._unreported.append((gateway, rank, request.keys))
        shares = [
            load.add(owner, request.prompt_tokens - match.tokens, request.account)
            for load, owner in ((gateway.sent, rank), (self._ranks[rank].load, gateway.pool))
        ]
        life = self._life(request, rank, *shares)
        first = next(life)
        heapq.heappush(self._open, (first, next(self._arrivals), life))
        return first - request.arrival_s

    def _life(
        self, request: TracedRequest, rank: str, sent: LoadShare, taken: LoadShare
    ) -> Iterator[float]:
        """Yield the times of the first and last token. A pool and a rank each count the load."""
        serving = self._ranks[rank]
        with sent, taken:
            first, step_s = serving.serve(request)
            yield first
            sent.note_prefilled()
            taken.note_prefilled()
            serving.held.shift(1, request, first, step_s)
            yield first + request.output_tokens * step_s
        serving.held.shift(-1, request, first, step_s)
        serving.running -= 1

    def _advance_to(self, now: float) -> None:
        while self._open and self._open[0][0] <= now:
            _, place, life = heapq.heappop(self._open)
            if (when := next(life, None)) is not None:
                heapq.heappush(self._open, (when, place, life))
        if now >= self._reported_at + REPORT_PERIOD_S:
            self._reported_at = now
            self._collect_reports(now)
            for gateway in self._gateways:
                self._report_to(gateway)
            self._unreported.clear()

    def _collect_reports(self, now: float) -> None:
        held = [rank.held.at(now) for rank in self._ranks.values()]
        self._held.append((max(held), sum(held)))
        for (name, rank), tokens in zip(self._ranks.items(), held, strict=True):
            room = RankRoom(_SLOTS, self._cache_tokens, tokens) if self._by_kv else None
            self._reports[name] = rank.load.report(room)

    def _report_to(self, gateway: _SimulatedGateway) -> None:
        for sender, rank, keys in self._unreported:
            if sender is not gateway:
                gateway.indexes[rank].add(keys)
