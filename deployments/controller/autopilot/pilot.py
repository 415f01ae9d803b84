"""The autopilot's decisions. The Controller and the simulation both run this, once a second."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from cluster.messages import Allowance, Chains, Cut
from deployments.controller.autopilot.batch_limits import BatchLimits
from deployments.controller.autopilot.causes import Shortage, shortage, why_slow
from deployments.controller.autopilot.config import AutopilotSettings
from deployments.controller.autopilot.cuts import Cuts, Goal, TenantCut, deepest
from deployments.controller.autopilot.ladder import Reach
from deployments.controller.autopilot.observations import (
    Latencies,
    Observation,
    Observed,
    Window,
    long_pause_s,
    without_background,
)
from deployments.controller.autopilot.prefill_load import (
    PrefillLoad,
    PrefillObserved,
    PrefillReport,
)
from deployments.controller.scheduler import DesiredScheduler
from scheduler_plugin.step_log import Pause

PERIOD_S = 1

_BY_THE_OPERATOR = "the settings changed"
_DECISIONS_KEPT = 20
_MISSED_FOR_S = 12
"""How long a target must be missed before that is reported. One slow request shows for less."""
_PAUSE_SHOWN_S = 12
"""How long a pause is still reported after its end, so that one after another reads as one."""
_BUSY_MEMORY_S, _BUSY_SHARE = 120, 0.25

_Limit = tuple[str, str]
"""A tenant, or "" for all, and the name of a limit."""
_SEQS, _BUDGET = ("", "max_num_seqs"), ("", "max_num_batched_tokens")

Unmet = Literal[
    "itl_unreachable", "itl_missed", "paused", "ttft_missed", "conflict", "not_cutting", "stale"
]
_TO_RESUME = "it waited to resume after an early exit, a failover or a preemption"
_STALE: dict[Unmet, str] = {"stale": "Too few engines are reporting, so nothing is changed."}


@dataclass(frozen=True)
class Decision:
    time: float
    """In seconds since the epoch."""
    change: dict[str, dict[str, Any]]
    """For each limit that moved, its value `from` and `to`."""
    reason: str
    tenant: str = ""
    """Whose thinking it changes, if the server has tenants."""

    def __str__(self) -> str:
        moves = (f"{name} {move['from']} -> {move['to']}" for name, move in self.change.items())
        whose = f" for the tenant {self.tenant}" if self.tenant else ""
        return f"{', '.join(moves)}{whose}, as {self.reason}"


@dataclass(frozen=True)
class PilotState:
    """What the autopilot reports. A new Controller resumes from the stored copy."""

    observed: Observed = field(default_factory=Observed)
    cuts: Mapping[str, Cut] = field(default_factory=dict)
    """By tenant, for those whose thinking is cut."""
    unmet: dict[Unmet, str] = field(default_factory=dict)
    decisions: tuple[Decision, ...] = ()
    hides_demand: bool = False
    """Whether it has lately cut so much thinking that a short queue says nothing of the load."""
    allowance: Allowance = field(default_factory=Allowance)
    """Under the server's own settings."""
    over_their_share: Mapping[str, Allowance] = field(default_factory=dict)
    """The tenants that are cut or whose requests queue, each with what its own audit allows."""
    prefill: PrefillObserved | None = None
    """None if the server has no prefill groups."""

    @property
    def cut(self) -> Cut:
        """The deepest that applies to any tenant."""
        return deepest(self.cuts)


class Pilot:
    def __init__(self, scheduler: DesiredScheduler, resumed: PilotState | None = None) -> None:
        self.state = resumed or PilotState()
        self._scheduler = scheduler
        self._limits = BatchLimits(*scheduler.lowered_to)
        self._cuts = Cuts(self.state.cuts)
        self._latencies = Latencies()
        self._prefill = PrefillLoad()
        self._decisions = deque(self.state.decisions, maxlen=_DECISIONS_KEPT)
        self._missed_since: dict[str, float] = {}
        self._share_cutting = 0.0
        self._steps = Window()
        self._shortage: Shortage | None = None
        self._long_pause: tuple[float, Pause] = -math.inf, Pause(0)
        """When a long pause was last seen, and the longest at that time."""

    def decide(
        self,
        now: float,
        settings: AutopilotSettings,
        seen: Observation | None,
        chains: Mapping[str, Chains],
        allowance_of: Callable[[str], Allowance],
        prefill: Sequence[PrefillReport] | None = None,
    ) -> list[Decision]:
        """Change the scheduler's desired limits, and `state`. `seen` is None if it is stale.

        `chains` and `allowance_of` go by tenant. `seen` and the limits are of the ranks that
        decode. `prefill` has the other ranks' reports, if there are prefill groups.
        """
        if prefill is not None:
            self._prefill.add(now, prefill)
        before = self._in_force()
        observed = self._latencies.add(now, seen or Observation())
        if seen:
            seen = replace(seen, steps=without_background(seen.steps))
            self._note_causes(now, settings, seen)
        reasons = self._follow(now, settings, seen, chains, allowance_of)
        self._scheduler.lower(self._limits.max_num_seqs, self._limits.budget.value)
        if _SEQS not in reasons or self._is_held_down_by_the_budget():
            reasons[_SEQS] = reasons.get(_BUDGET, _BY_THE_OPERATOR)
        if not settings.enabled:
            reasons = dict.fromkeys(before | reasons, "it was turned off")
        decisions = _decisions(now, before, self._in_force(), reasons)
        self._decisions += decisions

        cuts = self._cuts.in_force
        is_cutting = bool(cuts)
        self._share_cutting += (is_cutting - self._share_cutting) * PERIOD_S / _BUSY_MEMORY_S
        hides_demand = settings.enabled and (is_cutting or self._share_cutting > _BUSY_SHARE)
        unmet = self._unmet(now, settings, observed) if seen else _STALE
        unmet = unmet if settings.enabled else {}
        kept = tuple(self._decisions)
        over = {name: each.allowance for name, each in self._cuts.followed.items() if name}
        self.state = PilotState(
            observed,
            cuts,
            unmet,
            kept,
            hides_demand,
            allowance_of(""),
            over,
            self._prefill.observed,
        )
        return decisions

    def note_new_ranks(self) -> None:
        """Whether another group is needed must be found out anew."""
        self._share_cutting = 0.0

    def _note_causes(self, now: float, settings: AutopilotSettings, seen: Observation) -> None:
        if steps := self._steps.add(now, seen.steps):
            self._shortage = shortage(steps, self._scheduler.current.config)
        longest = max(seen.pauses, default=Pause(0))
        if settings.itl_ms and longest.seconds >= long_pause_s(settings.itl_ms / 1000):
            self._long_pause = now, longest

    def _follow(
        self,
        now: float,
        settings: AutopilotSettings,
        seen: Observation | None,
        chains: Mapping[str, Chains],
        allowance_of: Callable[[str], Allowance],
    ) -> dict[_Limit, str]:
        """Returns the reason for a change of each limit."""
        itl_s, ttft_s = (
            target / 1000 if settings.enabled and target else None
            for target in (settings.itl_ms, settings.ttft_ms)
        )
        bounds = self._scheduler.bounds
        upper = bounds.max_num_seqs, bounds.max_num_batched_tokens
        by_name = self._limits.follow(now, seen or Observation(), itl_s, upper)
        reasons = {("", name): reason for name, reason in by_name.items()}
        waits_for_prefill = self._prefill.holds_up_the_queue(self._shortage)
        goal = Goal(ttft_s, settings.max_effort, bounds.policy == "priority", waits_for_prefill)
        self._cuts.follow(now, goal, seen, chains, allowance_of, self._latencies.served)
        for tenant, each in self._cuts.followed.items():
            reasons |= {(tenant, name): each.why for name in vars(each.cut)}
        return reasons

    def _is_held_down_by_the_budget(self) -> bool:
        """A step's token budget must hold every running request."""
        wanted = self._limits.max_num_seqs or self._scheduler.bounds.max_num_seqs
        return self._scheduler.current.config.max_num_seqs < wanted

    def _in_force(self) -> dict[_Limit, Any]:
        config = self._scheduler.current.config
        cuts = {
            (tenant, name): value
            for tenant, each in self._cuts.followed.items()
            for name, value in vars(each.ladder.cut).items()
        }
        return {_SEQS: config.max_num_seqs, _BUDGET: config.max_num_batched_tokens, **cuts}

    def _unmet(
        self, now: float, settings: AutopilotSettings, observed: Observed
    ) -> dict[Unmet, str]:
        unmet: dict[Unmet, str] = {}
        step = self._latencies.slow_step
        itl_ms = min(observed.itl_ms or 0, round(1000 * step.seconds, 1)) if step else None
        misses_itl = self._has_missed(now, "itl", itl_ms, settings.itl_ms)
        alone_ms = 1000 * self._limits.alone.seconds
        if alone_ms > (settings.itl_ms or math.inf):
            unmet["itl_unreachable"] = (
                f"itl_ms cannot be met: even one request takes about {alone_ms:.1f} ms a token. "
                "The batches are left as they are."
            )
        elif misses_itl and step:
            remedy = self._prefill_remedy() if step.prompt_tokens > step.streams else ""
            unmet["itl_missed"] = f"itl_ms is missed. {why_slow(step)} {remedy}".rstrip()
        seen_at, pause = self._long_pause
        if settings.itl_ms and now - seen_at < _PAUSE_SHOWN_S:
            why = "it was preempted: the KV cache is full" if pause.is_preempted else _TO_RESUME
            unmet["paused"] = f"A stream got no token for {pause.seconds:.1f} s, as {why}."
        name, tenant = next(iter(self._cuts.followed.items()), ("", TenantCut()))
        if tenant.why_not and (observed.ttft_ms or 0) > (settings.ttft_ms or math.inf):
            queue = f"the queue of the tenant {name}" if name else "this queue"
            unmet["not_cutting"] = f"No thinking is cut for {queue}: {tenant.why_not}"
        if not self._has_missed(now, "ttft", observed.ttft_ms, settings.ttft_ms):
            return unmet
        remedy = self._remedy(settings, observed, tenant)
        limit, is_for_itl = self._limit_on_the_queue() if observed.queued else ("", False)
        if is_for_itl:
            unmet["conflict"] = (
                f"The targets conflict: ttft_ms is missed as the queue waits for {limit}. "
                f"That is what itl_ms allows, and itl_ms comes first. {remedy}"
            )
        else:
            cause = f" as the queue waits for {limit}" if limit else ""
            unmet["ttft_missed"] = f"ttft_ms is missed{cause}. {remedy}"
        return unmet

    def _limit_on_the_queue(self) -> tuple[str, bool]:
        """What the queue waits for, if the steps show it, and whether we lowered it for itl_ms."""
        config, bounds = self._scheduler.current.config, self._scheduler.bounds
        seqs, budget = config.max_num_seqs, config.max_num_batched_tokens
        match self._shortage:
            case "slots" if not self._limits.is_set_by_the_cache:
                return f"a slot, with max_num_seqs={seqs}", seqs < bounds.max_num_seqs
            case "slots" | "cache":
                return "room in the KV cache", False
            case "budget" | "budget_for_probes" as lack:
                whose = ", of which probes take most" if lack == "budget_for_probes" else ""
                limit = f"the token budget, max_num_batched_tokens={budget}{whose}"
                return limit, budget < bounds.max_num_batched_tokens
        return "", False

    def _remedy(self, settings: AutopilotSettings, observed: Observed, tenant: TenantCut) -> str:
        """`tenant` has the longest queue."""
        allowance = tenant.allowance
        is_for_prompts = not observed.queued or self._prefill.holds_up_the_queue(self._shortage)
        if is_for_prompts and (remedy := self._prefill_remedy()):
            return remedy
        if not observed.queued:
            return "Nothing is queued, so the time goes to the prompts themselves."
        if settings.max_effort is None:
            return "Add a group, or set max_effort to let requests think less."
        if tenant.why_not:
            return "Add a group."
        if tenant.ladder.cut != Reach.of(settings.max_effort, allowance).deepest:
            return "Thinking is being cut."
        if allowance.max_changed is None:
            return (
                "Thinking is cut as far as max_effort allows. Add a group, or set max_changed to "
                "let the audit allow deeper cuts."
            )
        return (
            "Thinking is cut as far as max_effort allows and the audit shows to be within "
            f"max_changed={allowance.max_changed:g}. Add a group."
        )

    def _prefill_remedy(self) -> str:
        return self._prefill.observed.remedy if self._prefill.observed else ""

    def _has_missed(
        self, now: float, name: str, observed: float | None, target: float | None
    ) -> bool:
        if (observed or 0) <= (target or math.inf):
            self._missed_since.pop(name, None)
            return False
        return now - self._missed_since.setdefault(name, now) >= _MISSED_FOR_S


def _decisions(
    now: float, before: dict[_Limit, Any], after: dict[_Limit, Any], reasons: dict[_Limit, str]
) -> list[Decision]:
    """One for each reason and tenant."""
    changes: dict[tuple[str, str], dict[str, Any]] = {}
    for (tenant, name), value in after.items():
        if value != (old := before.get((tenant, name))):
            reason = reasons.get((tenant, name), _BY_THE_OPERATOR)
            changes.setdefault((reason, tenant), {})[name] = {"from": old, "to": value}
    return [Decision(now, change, *why) for why, change in changes.items()]
