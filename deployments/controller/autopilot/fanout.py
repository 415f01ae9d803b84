"""The Controller's side of the autopilot: it gathers observations, and carries decisions out."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Container, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any

from pydantic import BaseModel

from cluster.config import ENGINE
from cluster.messages import AdminReply, Allowance, Chains, Cut, Versioned
from cluster.routing.choice import in_whole_groups
from cluster.stream import GenerationFailed
from cluster.transport.fleet import Fleet, Member
from cluster.transport.rpc import Peer, PeerLost, Reply, Service
from deployments.controller.autopilot.config import AutopilotChange, AutopilotSettings
from deployments.controller.autopilot.observations import Observation, combined
from deployments.controller.autopilot.pilot import PERIOD_S, Decision, Pilot, PilotState
from deployments.controller.autopilot.prefill_load import PrefillObserved, PrefillReport
from deployments.controller.autopilot.service import (
    LEASE_S,
    Applied,
    CutService,
    PilotedService,
    PrefillService,
)
from deployments.controller.desired import DesiredConfig
from deployments.controller.fanout import FanoutContext, ResourceFanout
from deployments.controller.scheduler import SchedulerFanout

logger = logging.getLogger("ray.serve")

_LONGEST_WAIT_S = 5
_DECISIONS = "decisions"


class DesiredAutopilot(DesiredConfig[AutopilotSettings, Applied]):
    def learn_from(self, replica: Applied) -> AutopilotSettings:
        return AutopilotSettings()


class AutopilotFanout(ResourceFanout[PilotedService, AutopilotSettings, Applied]):
    name = "autopilot"
    change_body = AutopilotChange
    deployment = ENGINE

    def __init__(
        self,
        desired: DesiredAutopilot,
        engines: Fleet[PilotedService],
        context: FanoutContext,
        scheduler: SchedulerFanout,
        loops: Fleet[CutService],
        allowance: Callable[[AutopilotSettings, str], Allowance],
        prefill: Fleet[PrefillService] | None = None,
    ) -> None:
        super().__init__(desired, engines, context)
        self._scheduler, self._loops, self._allowance = scheduler, loops, allowance
        self._prefill = prefill
        self._pilot: Pilot | None = None
        self._state = self._stored_state = PilotState()
        self._ranks = 0
        self._silent: set[str] = set()

    async def ask_status(self, peer: Peer[PilotedService]) -> Applied:
        return await peer.call(PilotedService.pilot_settings)

    async def send(
        self, peer: Peer[PilotedService], target: Versioned[AutopilotSettings]
    ) -> Applied:
        return await peer.call(PilotedService.configure_pilot, target)

    def applied_in(self, status: Applied) -> Versioned[AutopilotSettings]:
        return status

    async def load_other_records(self) -> None:
        """A cut whose lease has run out does not come back."""
        stored_at, state = await self._load_object(_DECISIONS) or (0, PilotState())
        if time.time() - stored_at >= LEASE_S:
            state = PilotState(decisions=state.decisions)
        self._state = self._stored_state = state

    async def save_other_records(self) -> None:
        """A cut is stored again and again, so that the next Controller knows how old it is."""
        state = self._state
        if state.cuts or state.decisions != self._stored_state.decisions:
            await self._save_object(_DECISIONS, (time.time(), state))
            self._stored_state = state

    def extra_reply_fields(self) -> dict[str, Any]:
        state, scheduler = self._state, self._scheduler.stored
        names = {"max_num_seqs", "max_num_batched_tokens"}
        limits = scheduler.current.config.model_dump(include=names) if scheduler else {}
        tenants = {
            name: {"limits": asdict(state.cuts.get(name, Cut())), "allowed": _as_json(allowance)}
            for name, allowance in state.over_their_share.items()
        }
        allowance = self._allowance(self.desired.current.config, "")
        observed = asdict(state.observed)
        if self._prefill is not None:
            observed["prefill"] = asdict(state.prefill or PrefillObserved())
        return {
            "observed": observed,
            "limits": limits | asdict(state.cut),
            "allowed": _as_json(allowance),
            **({"tenants": tenants} if allowance.is_by_tenant or tenants else {}),
            "unmet": state.unmet,
            "decisions": list(map(_decision_as_json, state.decisions)),
        }

    async def change(
        self, change: BaseModel | None, if_version: Container[int] | None
    ) -> AdminReply:
        """By the time that the reply says it is off, the operator's values are back."""
        reply = await super().change(change, if_version)
        if reply.status >= 400 or self.desired.current.config.enabled:
            return reply
        self._decide(None, {})
        await self._apply_limits()
        return AdminReply(reply.status, reply.body | self.extra_reply_fields())

    async def converge(self) -> None:
        await asyncio.gather(super().converge(), self._tick_for_ever())

    async def tick(self) -> None:
        by_rank, by_loop, prefill = await asyncio.gather(
            self._answers(self._fleet, PilotedService.observe),
            self._answers(self._loops, CutService.cuttable_chains),
            self._prefill_reports(),
        )
        groups: dict[str, list[Observation]] = {}
        for member, seen in by_rank:
            groups.setdefault(member.group, []).append(seen)
        # One stuck group must not stop the autopilot for all, nor one live rank steer all.
        is_fresh = 2 * len(by_rank) >= max(1, len(self._fleet.listed))
        chains = _by_tenant([chains for _, chains in by_loop])
        if self._pilot and len(self._fleet.listed) > self._ranks:
            self._pilot.note_new_ranks()
        self._ranks = len(self._fleet.listed)
        self._decide(combined(groups.values()) if is_fresh else None, chains, prefill)
        with suppress(TimeoutError):  # The scheduler tries again by itself.
            await asyncio.wait_for(self._apply_limits(), PERIOD_S)

    async def _prefill_reports(self) -> list[PrefillReport] | None:
        """Those of whole groups. A rank that hangs must not delay what is decided for the rest."""
        if self._prefill is None:
            return None
        replies = await self._prefill.call_all(
            PrefillService.observe_prefills, timeout_s=PERIOD_S / 2
        )
        answers = {m: each for m, each in replies.items() if isinstance(each, PrefillReport)}
        return [answers[member] for member in in_whole_groups(answers)]

    async def _apply_limits(self) -> None:
        await self._scheduler.save()
        await self._scheduler.send_to_those_behind()

    async def _tick_for_ever(self) -> None:
        while True:
            try:
                await asyncio.gather(self.tick(), asyncio.sleep(PERIOD_S))
            except Exception:  # The other resources need the Controller to stay up.
                logger.exception("The autopilot could not decide.")
                await asyncio.sleep(_LONGEST_WAIT_S)

    def _decide(
        self,
        seen: Observation | None,
        chains: Mapping[str, Chains],
        prefill: list[PrefillReport] | None = None,
    ) -> None:
        if self.stored is None or self._scheduler.stored is None:
            return
        pilot = self._pilot = self._pilot or Pilot(self._scheduler.desired, self._state)
        was_unmet = pilot.state.unmet
        settings = self.desired.current.config
        allowance_of = partial(self._allowance, settings)
        for decision in pilot.decide(time.time(), settings, seen, chains, allowance_of, prefill):
            logger.info("Autopilot: %s.", decision)
        if self._sleeps and not self._fleet.listed:  # Nothing is wrong if no rank reports.
            pilot.state = replace(pilot.state, unmet={})
        self._state = pilot.state
        for reason in pilot.state.unmet.keys() - was_unmet.keys():
            logger.warning("Autopilot: %s", pilot.state.unmet[reason])
        for _, rank in self._fleet.linked.values():
            rank.tell(PilotedService.show_pilot_state, pilot.state)
        for _, loop in self._loops.linked.values():
            loop.tell(CutService.apply_cuts, pilot.state.cuts)

    async def _answers(
        self, fleet: Fleet[Service], method: Callable[[Service], Awaitable[Reply]]
    ) -> list[tuple[Member, Reply]]:
        """Those of the replicas that answer in time. One that is stuck is waited for only once."""

        async def ask(member: Member, peer: Peer[Service]) -> list[tuple[Member, Reply]]:
            wait_s = PERIOD_S if member.id in self._silent else _LONGEST_WAIT_S
            self._silent.add(member.id)
            with suppress(TimeoutError, PeerLost, GenerationFailed):
                reply = await asyncio.wait_for(peer.call(method), wait_s)
                self._silent.discard(member.id)
                return [(member, reply)]
            return []

        self._silent &= self._fleet.linked.keys() | self._loops.linked.keys()
        replies = await asyncio.gather(*(ask(*each) for each in fleet.linked.values()))
        return list(chain.from_iterable(replies))


def _by_tenant(by_loop: list[dict[str, Chains]]) -> dict[str, Chains]:
    tenants = dict.fromkeys(chain.from_iterable(by_loop))
    return {name: _together([each[name] for each in by_loop if name in each]) for name in tenants}


def _together(by_loop: list[Chains]) -> Chains:
    return Chains(
        [length for chains in by_loop for length in chains.lengths],
        sum(chains.cut for chains in by_loop),
        min((chains.priority for chains in by_loop if chains.priority is not None), default=None),
    )


def _decision_as_json(decision: Decision) -> dict[str, Any]:
    return {name: value for name, value in asdict(decision).items() if name != "tenant" or value}


def _as_json(allowance: Allowance) -> dict[str, Any]:
    return {
        "max_changed": allowance.max_changed,
        "confidence": min(allowance.confidences, default=None),
        "thinking_cap": allowance.lowest_cap,
    }
