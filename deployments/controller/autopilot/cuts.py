"""Cut the thinking of the tenants that are over their share, and of no other.

Each rank shares itself fairly, and preempts for a tenant that is under its share. So the tenants
whose requests stay in the queue are those that are over theirs. Each of them has a ladder of its
own, which follows its own queue, frees its own slots, and goes as far as its own audit allows.
A server with no tenants has one, whose name is "".
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cluster.messages import Allowance, Chains, Cut, Effort
from deployments.controller.autopilot.ladder import Ladder, Reach
from deployments.controller.autopilot.observations import Observation, Queued
from deployments.controller.autopilot.triage import Queue, Triage

MOST_CUT = 16
"""Tenants at a time. It takes some milliseconds to work out what one's audit allows."""
_MOMENT_S = 2
"""A tenant that is under its share gets a slot sooner than this."""
_FORGOTTEN_AFTER_S = 120
_WAITS_FOR_PREFILL = "it waits for prompts that no prefill group is free to compute."


@dataclass(frozen=True)
class Goal:
    """What the operator allows, and what for."""

    ttft_s: float | None
    max_effort: Effort | None
    serves_by_priority: bool
    waits_for_prefill: bool = False
    """Whether the queue is due to too few prefill groups."""


@dataclass
class TenantCut:
    ladder: Ladder = field(default_factory=Ladder)
    triage: Triage = field(default_factory=Triage)
    cut: Cut = field(default_factory=Cut)
    """The ladder's, with the priority that it applies from."""
    allowance: Allowance = field(default_factory=Allowance)
    why: str = ""
    """The reason to give if the cut has just moved."""
    why_not: str = ""
    """Why nothing is cut, although its requests queue."""
    seen_at: float = 0

    def follow(
        self, now: float, goal: Goal, seen: Observation | None, chains: Chains, served: int
    ) -> None:
        """`seen` and `served` are this tenant's part of the whole."""
        reach = Reach.of(goal.max_effort if goal.ttft_s else None, self.allowance)
        ladder, priority, self.why_not = self.ladder, self.cut.priority, ""
        if seen and goal.ttft_s and goal.max_effort:
            queue = self.triage.assess(
                now, seen, chains, goal.ttft_s, self.allowance, reach, goal.serves_by_priority
            )
            if goal.waits_for_prefill and seen.queued:
                queue = Queue(why_not=_WAITS_FOR_PREFILL)
            self.why = ladder.follow(now, queue.waits_s, chains, goal.ttft_s, reach, served)
            priority = queue.priority if queue.waits_s else priority
            self.why_not = queue.why_not
            if queue.why_not and not queue.waits_s:
                self.why = "cutting the thinking is of no use to this queue"
        else:
            ladder.cut, self.why = reach.limited(ladder.cut), "the settings no longer allow it"
        self.cut = Cut() if ladder.cut == Cut() else replace(ladder.cut, priority=priority)


class Cuts:
    def __init__(self, resumed: Mapping[str, Cut]) -> None:
        self._tenants = {
            name: TenantCut(Ladder(replace(cut, priority=None)), cut=cut)
            for name, cut in resumed.items()
        }
        self.followed = dict(self._tenants)
        """The tenants that are cut or over their share, from the one with the longest queue."""

    @property
    def in_force(self) -> dict[str, Cut]:
        return {name: each.cut for name, each in self.followed.items() if each.cut != Cut()}

    def follow(
        self,
        now: float,
        goal: Goal,
        seen: Observation | None,
        chains: Mapping[str, Chains],
        allowance_of: Callable[[str], Allowance],
        served: int,
    ) -> None:
        """`served` requests have had their first token lately."""
        queues = self._over_their_share(seen.queued if seen else (), goal)
        followed = self._choose(queues)
        for name in {*chains, *followed}:
            self._tenants.setdefault(name, TenantCut()).seen_at = now
        self._tenants = {
            name: each
            for name, each in self._tenants.items()
            if now - each.seen_at < _FORGOTTEN_AFTER_S
        }
        self.followed = {name: self._tenants[name] for name in followed}
        for name in chains.keys() - followed:
            self._tenants[name].triage.note_priorities(now, (), chains[name])

        all_queued, all_slots = sum(map(len, queues.values())), sum(map(_slots, chains.values()))
        for name, tenant in self.followed.items():
            queue, own = queues.get(name, []), chains.get(name, Chains())
            share = _slots(own) / all_slots if _slots(own) else 1
            part = seen and replace(seen, queued=queue, tokens_per_s=share * seen.tokens_per_s)
            tenant.allowance = allowance_of(name)
            # The target lets a tenth of all requests be late, and each queue gets its part of that.
            own_served = round(served * len(queue) / all_queued) if all_queued else served
            tenant.follow(now, goal, part, own, own_served)

    def _over_their_share(self, queued: Sequence[Queued], goal: Goal) -> dict[str, list[Queued]]:
        """The queue of each tenant that is cut, or has waited for more than a moment."""
        queues: dict[str, list[Queued]] = {}
        for each in queued:
            queues.setdefault(each.tenant, []).append(each)
        moment_s, cut = min(_MOMENT_S, (goal.ttft_s or math.inf) / 2), self.in_force
        return {
            name: queue
            for name, queue in queues.items()
            if not name or name in cut or any(each.waited_s >= moment_s for each in queue)
        }

    def _choose(self, queues: Mapping[str, Sequence[Queued]]) -> list[str]:
        """A tenant that is cut stays until its ladder has come back up."""

        def longest_first(name: str) -> int:
            return -sum(each.may_be_cut for each in queues.get(name, ()))

        cut = self.in_force
        others = sorted((name for name in queues if name not in cut), key=longest_first)
        return sorted([*cut, *others][:MOST_CUT], key=longest_first)


def deepest(cuts: Mapping[str, Cut]) -> Cut:
    efforts = None, "light", "medium", "heavy"

    def depth(cut: Cut) -> tuple[float, ...]:
        return -(cut.thinking_cap or math.inf), -(cut.confidence or 1), efforts.index(cut.effort)

    return max(cuts.values(), key=depth, default=Cut())


def _slots(chains: Chains) -> int:
    return len(chains.lengths) + chains.cut
