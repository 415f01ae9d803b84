"""EnginePool: `generate` over every engine, with routing, pinning, abort and failover."""

import asyncio
import pickle
import uuid
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from cluster.routing.balance import Balancer, KnownRank
from cluster.routing.cache_view import CacheView
from cluster.routing.choice import in_whole_groups
from cluster.routing.failover import with_failover
from cluster.routing.prefill_choice import Work
from cluster.routing.prefixes import NO_MATCH
from cluster.routing.quarantine import Death, Quarantine, Retries
from cluster.services import EngineService
from cluster.stream import Deliver, Delta, GenerationFailed, GenerationRequest
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Args, Peer, PeerLost
from scheduler_plugin.hints import Lane

NO_ENGINE = "No engine group is running. Retry the request shortly."


@dataclass
class _Journey:
    """One request on its way through the pool, over as many engines as it takes."""

    request: GenerationRequest
    quarantine: Quarantine
    has_run: bool = False
    sent_as: str = ""
    """The id under which `member` knows it."""
    member: Member | None = None
    links: dict[str, Peer[EngineService]] = field(default_factory=dict)
    """The links that `member`'s group had then. A closed one still holds its crash report."""


class EnginePool:
    """Sends each request to an engine with `config_hash`, as others may run another model.

    While no group can take a request, it waits for up to `wait_s`.
    """

    def __init__(
        self,
        fleet: Fleet[EngineService],
        config_hash: str = "",
        wait_s: float = 0,
        by_cache: bool = False,
    ) -> None:
        self.fleet = fleet
        self.config_hash = config_hash
        self._wait_s = wait_s
        self._id = uuid.uuid4().hex
        self._balancer = Balancer(self._id)
        self._caches = CacheView() if by_cache else None
        self._routable: list[Member] = []
        self._links_by_group: dict[str, dict[str, Peer[EngineService]]] = {}
        """The groups that have all their ranks, draining ones included."""
        self._running: dict[str, _Journey] = {}
        self._retries = Retries()
        fleet.on_change = self._refresh
        self._refresh()

    @property
    def can_generate(self) -> bool:
        """Whether a group is up, or will be in a moment because its link was only reset."""
        return bool(self._routable or (self._wait_s and self.fleet.relinking))

    @property
    def only_decodes(self) -> bool:
        """Whether its engines have prefill groups."""
        return any(member.role == "decode" for member in self._routable)

    async def generate(self, request: GenerationRequest, deliver: Deliver) -> None:
        quarantine = self._retries.quarantine_for(request)
        journey = _Journey(request, quarantine, has_run=request.lane is not Lane.NORMAL)
        first, again = partial(self._attempt, journey), partial(self._attempt_again, journey)
        await with_failover(request, deliver, first, again, partial(self._expect_a_retry, journey))

    def route(self, request: GenerationRequest, groups: Container[str] | None = None) -> str:
        """The id of the engine that should serve `request`, in one of `groups` if given."""
        # A draining engine is no longer listed, but still serves the requests pinned to it.
        if request.engine is not None and self._can_continue_on(request.engine):
            return request.engine
        if request.lane is Lane.PROBE:
            raise GenerationFailed("The engine that holds the chain is gone.")
        if not (known := self._known_ranks(request, groups)):
            raise GenerationFailed(NO_ENGINE)
        prompt_tokens = len(request.core.prompt_token_ids or ())
        return self._balancer.choose(known, request.account, prompt_tokens).id

    def offer(self, request: GenerationRequest) -> tuple[str, Work] | None:
        """The engine that would serve a new request, and its work. None if it could not start."""
        request = self._caches.with_keys(request) if self._caches else request
        if not (known := self._known_ranks(request)):
            return None
        account, prompt_tokens = request.account, len(request.core.prompt_token_ids)
        chosen = self._balancer.choose(known, account, prompt_tokens)
        rank = next(each for each in known if each.id == chosen.id)
        ahead = self._balancer.tokens_ahead(rank, account, prompt_tokens)
        return None if ahead is None else (rank.id, Work(ahead, prompt_tokens - rank.match.tokens))

    async def generate_once(self, request: GenerationRequest, deliver: Deliver) -> None:
        """As `generate`, but the loss of its engine raises `PeerLost`."""
        await self._attempt(_Journey(request, Quarantine()), request, deliver)

    def _known_ranks(
        self, request: GenerationRequest, groups: Container[str] | None = None
    ) -> list[KnownRank]:
        ranks = [m for m in self._routable if groups is None or m.group in groups]
        if adapter := request.core.lora_request:
            ranks = [m for m in ranks if not self._lacks(m, adapter.lora_int_id)] or ranks
        asked_for = [m for m in ranks if m.data_parallel_rank == request.core.data_parallel_rank]
        caches, linked = self._caches, self.fleet.linked
        return [
            KnownRank(
                m.id, linked[m.id][1].notice, caches.match(m.id, request) if caches else NO_MATCH
            )
            for m in asked_for or ranks
        ]

    def _lacks(self, rank: Member, adapter_id: int) -> bool:
        load = self.fleet.linked[rank.id][1].notice
        return load is not None and adapter_id in load.missing_adapters

    def _place(
        self, request: GenerationRequest, groups: Container[str] | None = None
    ) -> tuple[str, GenerationRequest]:
        """Route a request that is about to be sent. Returns its engine, and what to send."""
        if self._caches is None:
            return self.route(request, groups), request
        request = self._caches.with_keys(request)
        engine = self.route(request, groups)
        return engine, self._caches.send(engine, request)

    def serving_groups(self) -> list[list[Peer[EngineService]]]:
        """The links to the ranks of each group that takes new requests."""
        return [list(self._links_by_group[group].values()) for group in self._groups()]

    async def vllm_config(self) -> Any:
        """The config that the engines resolved. Waits for the first of them to start."""
        while True:
            await self.fleet.wait_until(lambda: self._routable)
            _, peer = self.fleet.linked[self._routable[0].id]
            with suppress(PeerLost):
                return pickle.loads(await peer.call(EngineService.pickled_config))
            await asyncio.sleep(0.1)

    def tell(
        self, engine: str, method: Callable[[EngineService, *Args], Awaitable[None]], *args: *Args
    ) -> None:
        """Call one engine without waiting, if it is still there."""
        if engine in self.fleet.linked:
            self.fleet.linked[engine][1].tell(method, *args)

    async def _attempt(
        self, journey: _Journey, request: GenerationRequest, deliver: Deliver
    ) -> None:
        if request.engine is not None and self._is_relinking(request.engine):
            await self.fleet.wait_until(lambda: not self._is_relinking(request.engine or ""))
        if not self._has_place_for(journey, request):
            await self._wait_for_a_place(journey, request)
        # After a failover, the parent runs elsewhere and under another id than its child knows.
        if (parent := self._running.get(request.parent or "")) and parent.member:
            request = replace(request, parent=parent.sent_as, engine=parent.member.id)
        engine, request = self._place(request, journey.quarantine.allowed(self._groups()))
        journey.member, peer = self.fleet.linked[engine]
        journey.sent_as, journey.links = request.id, self._links_by_group[journey.member.group]
        self._running[journey.request.id] = journey

        def receive(delta: Delta) -> None:
            if not share.is_prefilled:
                share.note_prefilled()
                journey.has_run = True
            deliver(delta)

        sent = self._balancer.sent
        try:
            with sent.add(
                engine, request.new_prompt_tokens, request.account, request.lane
            ) as share:
                await peer.stream(EngineService.generate, request, self._id, deliver=receive)
        finally:
            self._running.pop(journey.request.id, None)

    async def _attempt_again(
        self, journey: _Journey, rest: GenerationRequest, deliver: Deliver
    ) -> None:
        assert journey.member is not None  # Only an attempt that was sent can be lost.
        if death := await self._death_of(journey.member, journey.links):
            with self._retries.remembering(journey.request, journey.quarantine):
                journey.quarantine.record(death, journey.sent_as, journey.has_run)
            rest = replace(rest, failover="engine_died", engine=None)
        else:  # That engine still has the tokens so far in its cache.
            rest = replace(rest, failover="link_reset", engine=journey.member.id)
        await self._attempt(journey, journey.quarantine.mark(rest, journey.has_run), deliver)

    async def _expect_a_retry(self, journey: _Journey) -> None:
        if journey.member is None or journey.request.lane is Lane.PROBE:
            return
        death = await self._death_of(journey.member, journey.links)
        if death and death.core_crashed:
            with self._retries.remembering(journey.request, journey.quarantine):
                journey.quarantine.record(death, journey.sent_as, journey.has_run)
            self._retries.expect(journey.request, journey.quarantine)

    async def _death_of(self, lost: Member, links: dict[str, Peer[EngineService]]) -> Death | None:
        """How the group of `lost` died, or None after a mere reset. `links` were that group's."""
        survivors = frozenset(self._groups() - {lost.group})
        if not await self.fleet.has_died(lost, links[lost.id]):
            return None
        return Death.of(lost.group, survivors, links.values())

    def _has_place_for(self, journey: _Journey, request: GenerationRequest) -> bool:
        is_pinned = request.engine is not None and self._can_continue_on(request.engine)
        return is_pinned or bool(journey.quarantine.allowed(self._groups()))

    async def _wait_for_a_place(self, journey: _Journey, request: GenerationRequest) -> None:
        def is_over() -> bool:
            hashes = {member.config_hash for member in self.fleet.listed.values()}
            was_redeployed = bool(hashes) and self.config_hash not in hashes
            return was_redeployed or self._has_place_for(journey, request)

        if request.lane is not Lane.PROBE:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._wait_s):
                    await self.fleet.wait_until(is_over)

    def _groups(self) -> set[str]:
        return {member.group for member in self._routable}

    def _is_relinking(self, engine: str) -> bool:
        """Whether a link to the engine's group has just closed. A reset leaves its cache whole."""
        linked, relinking = self.fleet.linked.get(engine), self.fleet.relinking
        member = linked[0] if linked else relinking.get(engine)
        return member is not None and any(m.group == member.group for m in relinking.values())

    def _can_continue_on(self, engine: str) -> bool:
        linked = self.fleet.linked.get(engine)
        return linked is not None and linked[0].group in self._links_by_group

    def _refresh(self) -> None:
        linked = (m for m, _ in self.fleet.linked.values() if m.config_hash == self.config_hash)
        if self._caches is not None:
            self._caches.follow(self.fleet)
        self._links_by_group = {}
        for member in (whole := in_whole_groups(linked)):
            peer = self.fleet.linked[member.id][1]
            self._links_by_group.setdefault(member.group, {})[member.id] = peer
        self._routable = in_whole_groups(m for m in whole if m.id in self.fleet.listed)
