"""One model's adapters: load them on every rank, store them, and only then tell the Gateways.

Until it is stored, no request can name an adapter. So a load that fails has nothing to undo but
the memory of the ranks where it worked, which the next round frees.
"""

import asyncio
import logging
from collections.abc import Awaitable, Container, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import ValidationError

from cluster.config import ENGINE, GATEWAY
from cluster.stream import GenerationFailed
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Peer, PeerLost
from deployments.controller import fanout
from deployments.controller.adapters import rules
from deployments.controller.adapters.digests import ModuleDigests
from deployments.controller.adapters.service import (
    LOAD_TIMEOUT_S,
    Adapter,
    AdapterGateway,
    AdapterRank,
    AdapterSetup,
    KnownModules,
    LiveAdapters,
    Refusal,
)
from deployments.controller.fanout import FanoutContext
from deployments.controller.records import prefix_of, store_timeout

logger = logging.getLogger("ray.serve")

Reply = TypeVar("Reply")

_NO_RANK = (
    "No engine of this model is running, so none can check the adapter. Retry once the model is "
    "ready. If it is asleep, send it a request first."
)


class ModelAdapters:
    def __init__(
        self,
        setup: AdapterSetup,
        ranks: Mapping[str, Fleet[AdapterRank]],
        gateways: Fleet[AdapterGateway],
        context: FanoutContext,
    ) -> None:
        """`ranks` has a fleet for each kind of Engine deployment."""
        self.setup, self.live = setup, LiveAdapters(base=setup.base, modules=setup.modules)
        self._fleets, self._gateways, self._context = ranks, gateways, context
        self._record = f"{prefix_of(context.model)}adapters"
        self._subject = context.model or setup.served_names[0]
        self._digests = ModuleDigests(context)
        self._lock = asyncio.Lock()
        self._loading: str | None = None
        self._in_use: set[Adapter] = set()
        self._last_served: set[Adapter] = set()
        self._store_is_in_doubt = False

    @property
    def names(self) -> set[str]:
        """The names that no other model's adapter may take."""
        loading = {self._loading} if self._loading else set()
        return self.live.loaded_in_any | self.setup.modules.keys() | loading

    @property
    def known_modules(self) -> KnownModules:
        return KnownModules(self._digests.by_name, set(self.live.hidden))

    def is_deploy_of(self, config_hash: str) -> bool:
        return config_hash in self._context.config_hashes.values()

    async def start(self, taken: Container[str]) -> None:
        """Take over what the last Controller stored, as far as this deploy allows."""
        await self._digests.start()
        record = await self._context.records.load(self._record)
        if record is not None:
            try:
                self.live = LiveAdapters.model_validate_json(record)
            except ValidationError:
                logger.warning("Dropped the stored adapters of %s, as unreadable.", self._subject)
        if self.live.version:
            await self._keep(rules.redeployed(self.live, self.setup, taken))
        elif record is not None or self.setup.modules:  # The next deploy must know of the modules.
            await self._store(rules.newest_only(self.live))

    async def load(self, adapter: Adapter, in_place: bool, taken: Container[str]) -> Refusal | None:
        """`taken` is read once this call's turn has come."""
        async with self._lock:
            if refusal := rules.refusal_to_load(adapter, in_place, self.live, self.setup):
                return refusal
            if adapter.name in taken:
                return rules.conflict(adapter.name, "another model, or one of its adapters")
            self._loading = adapter.name
            try:
                if isinstance(prepared := await self._prepare(adapter), Refusal):
                    return prepared
                return await self._commit(adapter.name, prepared)
            finally:
                self._loading = None

    async def unload(self, name: str) -> Refusal | None:
        async with self._lock:
            refusal = rules.refusal_to_unload(name, self.live)
            return refusal or await self._commit(name, None)

    async def admit(self, deployment: str, member: Member) -> None:
        """Give a replica that is starting the adapters. It is linked, so it gets later ones too.

        A rank that cannot load one starts all the same. Raises `OSError` if there is no answer.
        """
        fleet: Fleet[Any] = self._gateways if deployment == GATEWAY else self._fleets[deployment]
        if not self.setup.base or not (deployment == GATEWAY or self._is_ours(deployment, member)):
            return
        fleet.link(member)
        await self._in_time(fleet.wait_until(lambda: member.id in fleet.linked))
        _, peer = fleet.linked[member.id]
        if deployment == GATEWAY:
            await self._in_time(self._serve_on(peer))
        else:
            await asyncio.wait_for(self._keep_on(peer, only=False), LOAD_TIMEOUT_S)

    async def converge(self) -> None:
        while self.setup.base or self.live.earlier:
            await asyncio.sleep(fanout.CONVERGE_PERIOD_S)
            await self.run_round()

    async def run_round(self) -> None:
        """Reach any replica that missed a change, and free what no request needs any more."""
        async with self._lock:
            with suppress(OSError):
                if self._store_is_in_doubt:
                    await self._store(self.live)
                if self._fleets[ENGINE].listed and not self._refusal_by_ranks():
                    await self._end_rollout()
            is_known = await self._tell_gateways()
            await self._tell_ranks(only=is_known, timeout_s=self._context.ack_timeout_s)
            self._last_served = set(self.live.loaded.values())

    async def _prepare(self, adapter: Adapter) -> Adapter | Refusal:
        """Load `adapter` on every rank, also on those that start meanwhile."""
        for fleet in self._fleets.values():
            with suppress(TimeoutError):
                await self._in_time(fleet.wait_until(fleet.is_complete))
        if refusal := self._refusal_by_ranks():
            return refusal
        replies: dict[Member, Adapter | Refusal | None] = {}
        while ranks := {m: peer for m, peer in self._ranks().items() if m not in replies}:
            calls = (self._prepare_on(member, peer, adapter) for member, peer in ranks.items())
            replies |= zip(ranks, await asyncio.gather(*calls), strict=True)
            if refusal := next((r for r in replies.values() if isinstance(r, Refusal)), None):
                return refusal
        if len(found := {each for each in replies.values() if each}) > 1:
            message = f"The files at {adapter.path} differ between the ranks, so nothing changed."
            return Refusal(409, message, "Conflict")
        return found.pop() if found else _unavailable(_NO_RANK)

    def _refusal_by_ranks(self) -> Refusal | None:
        """None if all running ranks are of this deploy, and linked."""
        for kind, fleet in self._fleets.items():
            if not all(self._is_ours(kind, member) for member in fleet.listed.values()):
                return _unavailable("A redeploy is replacing the engines. Retry when it is done.")
            if not fleet.is_complete():
                return _unavailable("A rank does not answer, so nothing changed. Retry shortly.")
        return None

    async def _prepare_on(
        self, member: Member, peer: Peer[AdapterRank], adapter: Adapter
    ) -> Adapter | Refusal | None:
        """None if the rank was draining, and has left."""
        is_listed = any(member.id in fleet.listed for fleet in self._fleets.values())
        rank = f"Rank {member.rank} of group {member.group}"
        try:
            reply = await asyncio.wait_for(
                peer.call(AdapterRank.prepare_adapter, adapter), LOAD_TIMEOUT_S
            )
        except PeerLost:
            return _unavailable(f"{rank} was lost, so nothing changed.") if is_listed else None
        except TimeoutError:
            return _unavailable(f"{rank} took over {LOAD_TIMEOUT_S} s, so nothing changed.")
        except GenerationFailed as failure:
            reply = Refusal(500, failure.message, "InternalServerError")
        if isinstance(reply, Refusal):
            logger.warning("%s cannot load the adapter %s. %s", rank, adapter.name, reply.message)
        return reply

    async def _commit(self, name: str, adapter: Adapter | None) -> Refusal | None:
        self._last_served.update(self.live.loaded.values())
        try:
            if adapter:  # Only this deploy's ranks run, and only they have checked it.
                await self._end_rollout()
            await self._store(rules.changed(self.live, name, adapter))
        except OSError as error:
            return _unavailable(f"The change was not stored. {error} Retry shortly.")
        event = f"loaded from {adapter.path}" if adapter else "unloaded"
        logger.info("The adapter %s of %s was %s.", name, self._subject, event)
        if adapter:  # A rank may have joined while the store answered.
            await self._tell_ranks(only=False, timeout_s=LOAD_TIMEOUT_S)
        for _ in range(2):  # A Gateway may go, or lose its link, during the first try.
            with suppress(TimeoutError):
                await self._in_time(self._gateways.wait_until(self._reaches_all_gateways))
            if await self._tell_gateways():
                return None
        message = "The change is stored, but a Gateway has not answered. It follows once it does."
        return Refusal(504, message, "Gateway Timeout")

    async def _end_rollout(self) -> None:
        await self._digests.forget_other_deploys()
        if self.live.earlier:
            await self._keep(rules.newest_only(self.live))

    async def _keep(self, kept: LiveAdapters) -> None:
        """Store what a redeploy leaves, and log what it does not."""
        dropped = ", ".join(self.live.loaded_in_any - kept.loaded_in_any)
        if kept != self.live:
            await self._store(kept)
        if dropped:
            why = "changed their base model, or has a use for their names"
            logger.warning(
                "Dropped adapters of %s: %s. A redeploy %s.", self._subject, dropped, why
            )

    async def _store(self, live: LiveAdapters) -> None:
        self._store_is_in_doubt = True  # A write may land although its answer never comes.
        async with store_timeout():
            await self._context.records.save(self._record, live.model_dump_json().encode())
        self.live, self._store_is_in_doubt = live, False

    async def _tell_gateways(self) -> bool:
        """Returns whether all have answered, and so whether `_in_use` is all that is in use."""
        is_complete = self._reaches_all_gateways()
        calls = (self._in_time(self._serve_on(peer)) for _, peer in self._gateways.linked.values())
        replies = await asyncio.gather(*calls, return_exceptions=True)
        answers = [each for each in replies if isinstance(each, set)]
        is_complete &= len(answers) == len(replies)
        self._in_use = set().union(*answers, () if is_complete else self._in_use)
        return is_complete

    def _reaches_all_gateways(self) -> bool:
        return self._gateways.is_complete() and not self._gateways.relinking

    async def _tell_ranks(self, only: bool, timeout_s: float) -> None:
        calls = (self._keep_on(peer, only) for peer in self._ranks().values())
        await asyncio.gather(
            *(asyncio.wait_for(call, timeout_s) for call in calls), return_exceptions=True
        )

    async def _serve_on(self, peer: Peer[AdapterGateway]) -> set[Adapter]:
        return await peer.call(AdapterGateway.serve_adapters, self._context.model, self.live)

    async def _keep_on(self, peer: Peer[AdapterRank], only: bool) -> None:
        # What was served until just now stays for a round, for requests that are being rendered.
        retiring = (self._in_use | self._last_served).difference(self.live.loaded.values())
        wanted = [*self.live.loaded.values(), *retiring]
        await peer.call(AdapterRank.keep_adapters, self.live.version, wanted, only)
        if self.setup.modules:
            await self._digests.learn(await peer.call(AdapterRank.module_digests))
            await peer.call(AdapterRank.keep_modules, self.known_modules)

    def _ranks(self) -> dict[Member, Peer[AdapterRank]]:
        return {
            member: peer
            for kind, fleet in self._fleets.items()
            for member, peer in fleet.linked.values()
            if self._is_ours(kind, member)
        }

    def _is_ours(self, kind: str, member: Member) -> bool:
        """Others may run another base model. They keep what they have until they are gone."""
        return member.config_hash == self._context.config_hashes[kind]

    async def _in_time(self, answer: Awaitable[Reply]) -> Reply:
        return await asyncio.wait_for(answer, self._context.ack_timeout_s)


def _unavailable(message: str) -> Refusal:
    return Refusal(503, message, "ServiceUnavailableError")
