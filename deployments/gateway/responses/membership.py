"""Have every Gateway linked to this one for as long as it may hold responses.

Serve lists a Gateway a moment after it has begun to listen, and no longer while it drains. Another
that asked only the listed ones would take this one's responses for unknown.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from cluster.transport.fleet import Member
from deployments.gateway.http.reporting.peers import Peers
from deployments.gateway.responses.finder import NO_ANSWER, TIMEOUT_S


class Membership:
    def __init__(self, peers: Peers, may_be_several: bool) -> None:
        self._peers, self._may_be_several = peers, may_be_several
        self._is_known = asyncio.Event()

    async def follow(self, on_change: Callable[[bool], None]) -> None:
        """Runs for ever. `on_change` learns whether Serve is stopping this Gateway."""
        peers, fleet = self._peers, self._peers.fleet
        await fleet.wait_until(lambda: peers.own_id in fleet.listed)
        own, told = fleet.listed[peers.own_id], set[str]()

        def view() -> tuple[set[str], set[str]]:
            return set(fleet.listed), set(fleet.linked)

        while True:
            seen, others = view(), peers.others()
            on_change(peers.own_id not in fleet.listed)
            await asyncio.gather(*(self._introduce(own, name) for name in others.keys() - told))
            told = set(others)
            if not peers.has_unlinked():
                self._is_known.set()
            await fleet.wait_until(lambda seen=seen: view() != seen)  # type: ignore[misc]

    async def wait_until_known(self) -> None:
        """Call this before a client learns of a response. It waits only just after a start."""
        if not self._is_known.is_set() and (self._may_be_several or self._peers.others()):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_known.wait(), TIMEOUT_S)
            self._is_known.set()

    async def link_to_gateway(self, member: Member) -> None:
        fleet = self._peers.fleet
        fleet.link(member)
        with suppress(TimeoutError):
            await asyncio.wait_for(fleet.wait_until(lambda: member.id in fleet.linked), TIMEOUT_S)

    async def _introduce(self, own: Member, name: str) -> None:
        if peer := self._peers.others().get(name):
            with suppress(*NO_ANSWER):
                await asyncio.wait_for(peer.call(Membership.link_to_gateway, own), TIMEOUT_S)
