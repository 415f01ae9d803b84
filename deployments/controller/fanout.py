"""Store a live resource's settings, bring every replica to them, and report which have got there.

One rule holds for all resources: a version is stored before any replica or client hears of it.
"""

import asyncio
import logging
import pickle
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Mapping
from contextlib import asynccontextmanager, suppress
from copy import copy
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, SecretStr

from cluster.config import ENGINE
from cluster.messages import AdminReply, Config, ResourceAddress, Versioned
from cluster.stream import GenerationFailed
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Peer, PeerLost, Service
from deployments.controller.desired import DesiredConfig, LiveState, Status
from deployments.controller.kept import Kept
from deployments.controller.records import Records, prefix_of, store_timeout
from deployments.versions import version_of
from scheduler_plugin.config import ReconfigureError

logger = logging.getLogger("ray.serve")

Record = TypeVar("Record")

CONVERGE_PERIOD_S = 2
_NEVER_RAN = (
    "The model `{}` has not run since it was deployed or changed, and only an engine knows its "
    "defaults and limits. Send it a request first. Any earlier live values are kept."
)


@dataclass(frozen=True)
class FanoutContext:
    """What the live resources of one model have in common."""

    records: Records
    config_hashes: Mapping[str, str]
    """By deployment, that of the latest deploy's replicas. Any others are on their way out."""
    ack_timeout_s: float
    model: str = ""
    """Its key under `models`, if there is such a section."""
    may_sleep: bool = False
    hf_token: SecretStr | None = None


class ResourceFanout(ABC, Generic[Service, Config, Status]):
    """A subclass declares a live resource: its name, its replicas, and how to talk to them."""

    name: ClassVar[str]
    """As in `/admin/NAME`."""
    change_body: ClassVar[type[BaseModel]]
    """The body of a PATCH. Every field is optional."""
    deployment: ClassVar[str]
    """The deployment whose replicas apply the settings."""

    def __init__(
        self, desired: DesiredConfig[Config, Status], fleet: Fleet[Service], context: FanoutContext
    ) -> None:
        self.desired = desired
        self.stored: DesiredConfig[Config, Status] | None = None
        """`desired` as it was last saved. None until a replica has answered."""
        self._fleet, self._context = fleet, context
        self._statuses: dict[str, Status] = {}
        self._fitted_to: str | None = None
        """The config hash of the replica from which `desired` has its defaults and limits."""
        self._lock = asyncio.Lock()
        self._store_is_behind = False
        self._in_store: LiveState | None = None
        """None if that is in doubt, as after a write that timed out."""
        self._loaded = LiveState()
        self._latest_status: Status | None = None
        """That to which `desired` is fitted, if its replica is of the latest deploy."""
        self._kept_status = self._kept("status") if self._sleeps else None

    @property
    def address(self) -> ResourceAddress:
        return ResourceAddress(self.name, model=self._context.model)

    @property
    def label(self) -> str:
        """Names the resource in the store and in the log."""
        return self.name

    @abstractmethod
    async def ask_status(self, peer: Peer[Service]) -> Status: ...

    @abstractmethod
    async def send(self, peer: Peer[Service], target: Versioned[Config]) -> Status:
        """The replica must ignore a version below its own."""

    @abstractmethod
    def applied_in(self, status: Status) -> Versioned[Config]: ...

    async def ask_last_status(self, peer: Peer[Service]) -> Status:
        """Override this if a fresh status takes long."""
        return await self.ask_status(peer)

    def config_hash_of(self, member: Member, status: Status) -> str:
        return member.config_hash

    async def load_other_records(self) -> None:
        """Override this and the next if the resource keeps more than its settings."""
        return

    async def save_other_records(self) -> None:
        """Called after each round of the replicas' statuses, and never twice at once."""
        return

    def extra_reply_fields(self) -> dict[str, Any]:
        return {}

    def extra_row_fields(self, status: Status | None) -> dict[str, Any]:
        return {}

    async def start(self) -> None:
        """Load what the last Controller stored, and meet the replicas that are running."""
        if state := await self._load("settings", LiveState.model_validate_json):
            self.desired.state = self._loaded = state
        await self.load_other_records()
        if kept := self._kept_status:
            await kept.load()
            if kept.value:
                self._fit(self._context.config_hashes[self.deployment], pickle.loads(kept.value))
        await self.meet_replicas()

    async def meet_replicas(self) -> None:
        with suppress(TimeoutError):
            await self._in_time(self._fleet.wait_until(self._fleet.is_complete))
        await self._ask_all(self.ask_last_status)

    async def admit(self, member: Member) -> None:
        """Bring a replica that is starting to the current version. It gets every later one too.

        Raises `OSError` if the replica or the store does not answer.
        """
        self._fleet.link(member)
        await self._in_time(self._fleet.wait_until(lambda: member.id in self._fleet.linked))
        _, peer = self._fleet.linked[member.id]
        status = self._statuses[member.id] = await self._in_time(self.ask_status(peer))
        async with self._writing():
            await self._context.records.check_not_replaced()
            self._fit_to(member, status)
            if self._fitted_to is None:
                raise ConnectionError("A redeploy has brought settings that this replica refuses.")
            target = await self._save_all()
        self._statuses[member.id] = await self._in_time(self.send(peer, target))

    async def read(self) -> AdminReply:
        await self._ask_all(self.ask_status)
        return self._report(self.stored)

    async def change(
        self, change: BaseModel | None, if_version: Container[int] | None
    ) -> AdminReply:
        """Apply `change`, or the starting values if it is None."""
        if self.stored is None:
            return self._report(None)
        try:
            async with self._writing():
                version = self.stored.state.version
                if if_version is not None and version not in if_version:
                    message = f"If-Match does not name the current version, {version}."
                    return AdminReply(412, {"message": message})
                draft = copy(self.desired)
                if change is None:
                    draft.reset()
                else:
                    draft.change(change)
                await self._save_settings(draft)
                self.desired.continue_from(draft.state)
        except ReconfigureError as error:
            return AdminReply(422, {"message": str(error), "param": error.field})
        except OSError as error:
            message = f"The change was not stored. {error} Read the version and retry."
            return AdminReply(503, {"message": message})
        await self._ask_all(lambda peer: self.send(peer, draft.current))
        return self._report(draft)

    async def converge(self) -> None:
        """Keep sending the settings to any replica that missed them."""
        while True:
            await asyncio.sleep(CONVERGE_PERIOD_S)
            await self._ask_all(self.ask_last_status)
            self._statuses = {m.id: s for m, s in self._rows() if s is not None}
            await self.send_to_those_behind()

    async def save(self) -> None:
        """Store what has changed without the operator. If the store is down, that waits."""
        try:
            async with self._writing():
                for member, status in self._rows():
                    if status is not None and not self._is_latest(self._fitted_to):
                        self._fit_to(member, status)
                if self._fitted_to is not None:
                    await self._save_all()
        except OSError as error:
            if not self._store_is_behind:
                logger.warning("Cannot store %s, so it stays as it is. %s", self.address, error)
            self._store_is_behind = True
        else:
            self._store_is_behind = False

    async def send_to_those_behind(self) -> None:
        if self.stored is None:
            return
        target = self.stored.current
        behind = [
            self._ask(member, self.send(peer, target))
            for member, peer in self._fleet.linked.values()
            if member.id in self._statuses and self.applied_in(self._statuses[member.id]) != target
        ]
        await asyncio.gather(*behind)

    @property
    def _sleeps(self) -> bool:
        """Whether it is normal for this resource to have no replicas."""
        return self._context.may_sleep and self.deployment == ENGINE

    def _kept(self, what: str) -> Kept:
        context = self._context
        return Kept(context.records, self._record_name(what), context.config_hashes[ENGINE])

    async def _load(self, what: str, decode: Callable[[bytes], Record]) -> Record | None:
        """A record that cannot be read is dropped, or no Controller could ever start again."""
        if (record := await self._context.records.load(self._record_name(what))) is None:
            return None
        try:
            return decode(record)
        except Exception as error:  # Unpickling can raise anything.
            cause = type(error).__name__
            self.desired.note_dropped(f"Dropped the stored {what}, as unreadable ({cause}).")
            return None

    async def _save(self, what: str, record: bytes) -> None:
        await self._context.records.save(self._record_name(what), record)

    def _record_name(self, what: str) -> str:
        return f"{prefix_of(self._context.model)}{self.label}/{what}"

    async def _load_object(self, what: str) -> Any:
        """None unless this same code stored it, as other code's objects may lack our fields."""

        def unpickle(record: bytes) -> Any:
            if not record.startswith(code := version_of().encode()):
                raise ValueError("Other code stored this record.")
            return pickle.loads(record[len(code) :])

        return await self._load(what, unpickle)

    async def _save_object(self, what: str, value: object) -> None:
        await self._save(what, version_of().encode() + pickle.dumps(value))

    @asynccontextmanager
    async def _writing(self) -> AsyncIterator[None]:
        async with store_timeout(), self._lock:
            yield

    def _fit_to(self, member: Member, status: Status) -> None:
        """A replica from before a redeploy will do until there is a newer one, unless a value
        would be dropped for its sake."""
        config_hash = self.config_hash_of(member, status)
        if self._is_latest(config_hash) or (self._fitted_to is None and self.desired.fits(status)):
            self._fit(config_hash, status)

    def _fit(self, config_hash: str, status: Status) -> None:
        self.desired.fit_to(status)
        self._fitted_to = config_hash
        self._latest_status = status if self._is_latest(config_hash) else None

    def _is_latest(self, config_hash: str | None) -> bool:
        return config_hash == self._context.config_hashes[self.deployment]

    async def _save_all(self) -> Versioned[Config]:
        for status in self._statuses.values():
            self.desired.renumber_above(self.applied_in(status).version)
        await self.save_other_records()
        if self._kept_status and self._latest_status is not None:
            await self._kept_status.save(pickle.dumps(self._latest_status))
        await self._save_settings(draft := copy(self.desired))
        return draft.current

    async def _save_settings(self, draft: DesiredConfig[Config, Status]) -> None:
        if draft.state != self._in_store:
            self._in_store = None
            await self._save("settings", draft.state.model_dump_json().encode())
            self._in_store = draft.state
        self._log_news_in(draft)
        self.stored = draft

    def _log_news_in(self, draft: DesiredConfig[Config, Status]) -> None:
        old, new = self.stored.state if self.stored else self._loaded, draft.state
        for each in draft.dropped:
            if each not in (self.stored or old).dropped:
                logger.warning("%s: %s", self.address, each.message)
        if new.version != old.version:
            moves = ", ".join(
                f"{name} {old.config[name]!r} -> {value!r}"
                for name, value in new.config.items()
                if value != old.config.get(name, value)
            )
            subject = " of ".join(filter(None, (self.label.capitalize(), self._context.model)))
            logger.info(
                "%s version %d: %s (by %s)",
                *(subject, new.version, moves or "no value changed", new.author),
            )

    async def _ask_all(self, ask: Callable[[Peer[Service]], Awaitable[Status]]) -> None:
        linked = self._fleet.linked.values()
        await asyncio.gather(*(self._ask(member, ask(peer)) for member, peer in linked))
        await self.save()

    async def _ask(self, member: Member, answer: Awaitable[Status]) -> None:
        # After a failure, the replica's row in the reply shows that it is behind.
        with suppress(TimeoutError, PeerLost, GenerationFailed):
            self._statuses[member.id] = await self._in_time(answer)

    async def _in_time(self, answer: Awaitable[Record]) -> Record:
        return await asyncio.wait_for(answer, self._context.ack_timeout_s)

    def _rows(self) -> list[tuple[Member, Status | None]]:
        members = self._fleet.listed | {m.id: m for m, _ in self._fleet.linked.values()}
        ordered = sorted(members.values(), key=lambda member: (member.group, member.rank))
        return [(member, self._statuses.get(member.id)) for member in ordered]

    def _report(self, target: DesiredConfig[Config, Status] | None) -> AdminReply:
        if target is None and self._context.may_sleep:
            return AdminReply(503, {"message": _NEVER_RAN.format(self._context.model)})
        if target is None:
            return AdminReply(503, {"message": f"No {self.deployment} has started yet."})
        rows = self._rows()
        is_applied = all(self._has_reached(status, target.current) for _, status in rows)
        body = {
            **target.state.model_dump(include={"version", "author", "config"}),
            "dropped": [each.model_dump() for each in (self.stored or target).dropped],
            **self.extra_reply_fields(),
            "replicas": [self._row(member, status) for member, status in rows],
        }
        return AdminReply(200 if (rows or self._sleeps) and is_applied else 202, body)

    def _has_reached(self, status: Status | None, target: Versioned[Config]) -> bool:
        if status is None:
            return False
        applied = self.applied_in(status)
        return applied == target or applied.version > target.version  # A later change includes it.

    def _row(self, member: Member, status: Status | None) -> dict[str, Any]:
        applied = None if status is None else self.applied_in(status)
        return {
            "id": member.id,
            "group": member.group,
            "rank": member.rank,
            "version": applied and applied.version,
            "config": applied and applied.config.model_dump(),
            **self.extra_row_fields(status),
        }
