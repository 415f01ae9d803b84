"""Bring every engine core to the desired scheduler settings, and report who has got there."""

import asyncio
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cluster.control.desired import DesiredState, StaleVersion, Versioned
from cluster.stream import GenerationFailed
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Peer, PeerLost
from scheduler_plugin.config import ReconfigureError, SchedulerReconfigure, SchedulerStatus

_CONVERGE_PERIOD_S = 2


@dataclass(frozen=True)
class Reply:
    """An admin call's outcome. Refusals are data, as Ray puts tracebacks into exceptions' text."""

    status: int
    body: dict[str, Any]


class Fanout:
    def __init__(self, fleet: Fleet, start: SchedulerReconfigure, timeout_s: float) -> None:
        self._fleet = fleet
        self._start = start
        self._timeout_s = timeout_s
        self._desired: DesiredState | None = None
        self._statuses: dict[str, SchedulerStatus] = {}

    async def recover(self) -> None:
        """Learn the newest version from the replicas that are already running."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._fleet.wait_until(self._fleet.is_complete), self._timeout_s)
        await self._ask_all("last_status")

    def join(self, member: Member, status: SchedulerStatus) -> Versioned:
        """What a new replica must apply. It gets every later change, listed by Serve or not."""
        self._desired = self._desired or DesiredState(self._start, status)
        self._desired.admit(status)
        self._fleet.link(member)
        return self._desired.current

    async def read(self) -> Reply:
        await self._ask_all("read_status")
        return self._report()

    async def change(
        self, change: SchedulerReconfigure | None, if_version: Container[int] | None
    ) -> Reply:
        """Apply `change`, or the starting values if it is None."""
        if (desired := self._desired) is None:
            return self._report()
        try:
            # Nothing is awaited before the version is taken, so concurrent changes are ordered.
            desired.change(desired.start if change is None else change, if_version)
        except StaleVersion as error:
            return Reply(412, {"message": str(error)})
        except ReconfigureError as error:
            return Reply(422, {"message": str(error), "param": error.field})
        target = desired.current
        await self._ask_all("reconfigure", target.config, target.version)
        return self._report(target)

    async def converge(self) -> None:
        """Repeat the desired settings to any core that missed them."""
        while True:
            await asyncio.sleep(_CONVERGE_PERIOD_S)
            await self._ask_all("last_status")
            self._statuses = {m.id: s for m, s in self._rows() if s is not None}
            if (desired := self._desired) is None:
                continue
            target = desired.current
            await asyncio.gather(
                *(
                    self._ask(member, peer, "reconfigure", target.config, target.version)
                    for member, peer in self._fleet.linked.values()
                    if member.id in self._statuses
                    and not desired.is_applied(self._statuses[member.id])
                )
            )

    async def _ask_all(self, method: str, *args: Any) -> None:
        linked = self._fleet.linked.values()
        await asyncio.gather(*(self._ask(member, peer, method, *args) for member, peer in linked))

    async def _ask(self, member: Member, peer: Peer, method: str, *args: Any) -> None:
        try:
            status = await asyncio.wait_for(peer.call(method, *args), self._timeout_s)
        except (TimeoutError, PeerLost, GenerationFailed):
            return  # Its row shows that it lags.
        self._statuses[member.id] = status
        try:
            self._desired = self._desired or DesiredState(self._start, status)
        except ReconfigureError:
            return  # An engine from before a redeploy, too small for the new starting values.
        self._desired.observe(status)

    def _rows(self) -> list[tuple[Member, SchedulerStatus | None]]:
        members = self._fleet.listed | {m.id: m for m, _ in self._fleet.linked.values()}
        ordered = sorted(members.values(), key=lambda member: (member.group, member.rank))
        return [(member, self._statuses.get(member.id)) for member in ordered]

    def _report(self, target: Versioned | None = None) -> Reply:
        if (desired := self._desired) is None:
            return Reply(503, {"message": "No engine has started yet."})
        target = target or desired.current
        rows = self._rows()
        applied = all(status is not None and _has_reached(status, target) for _, status in rows)
        body = {
            "version": target.version,
            "config": target.config.model_dump(),
            "ceiling": desired.limits.ceiling.model_dump(),
            "replicas": [_row(member, status) for member, status in rows],
        }
        return Reply(200 if rows and applied else 202, body)


def _has_reached(status: SchedulerStatus, target: Versioned) -> bool:
    """A later change, made while this one travelled, includes it."""
    return status.version > target.version or Versioned(status.version, status.config) == target


def _row(member: Member, status: SchedulerStatus | None) -> dict[str, Any]:
    fields = ("version", "config", "running", "waiting", "steps", "applied_at_step")
    known = status.model_dump() if status else {}
    place = {"id": member.id, "group": member.group, "rank": member.rank}
    return place | {name: known.get(name) for name in fields}
