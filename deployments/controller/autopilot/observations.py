"""What the ranks report, and the recent part of it that the autopilot decides from."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from scheduler_plugin.step_log import Pause, Step

FEWEST_STEPS = 20
"""Fewer than these say nothing about a 90th percentile."""
MAX_AGE_S = 120
_RECENT_S = 3
_FIRST_TOKENS_S = 10


class Queued(NamedTuple):
    waited_s: float
    """Without the time that its prompt was away at a prefill group."""
    priority: int = 0
    may_be_cut: bool = True
    tenant: str = ""


@dataclass(frozen=True)
class Observation:
    """What happened since the last one, on one rank or on all. Only steps show background work."""

    steps: Sequence[Step] = ()
    first_tokens_s: Sequence[float] = ()
    """How long each request that got its first token had waited for it."""
    queued: Sequence[Queued] = ()
    """The requests that are now in the queue."""
    tokens_per_s: float = 0
    """How fast tokens were computed, apart from clients' prompts. 0 if no step shows it."""
    pauses: Sequence[Pause] = ()
    """The clients' streams that are now paused."""
    ranks: int = 1
    away_s: Sequence[float] = ()
    """How long each request has waited whose prompt is now at a prefill group."""


def tokens_per_s(steps: Sequence[Step]) -> float:
    """For one rank. Probes count in full, as in `Allowance`. Drafts count too, so it errs high.

    A background request counts as the one token that a client's would get in its place.
    """
    timed = [step for step in steps if step.seconds and step.streams]
    tokens = sum(_tokens_for_output(step) * step.stages for step in timed)
    return tokens / sum(step.seconds for step in timed) if timed else 0


def _tokens_for_output(step: Step) -> int:
    if step.background:
        return step.streams + step.probe_tokens + step.background
    return step.tokens - step.prompt_tokens


def without_background(steps: Sequence[Step]) -> list[Step]:
    """The steps that the autopilot may act on. Each rank answers for the others itself."""
    return [step for step in steps if not step.background]


def combined(groups: Iterable[Sequence[Observation]]) -> Observation:
    """One observation from those of each group's ranks."""
    groups = list(groups)
    ranks = [rank for group in groups for rank in group]
    return Observation(
        [step for group in groups for step in _in_lockstep(group)],
        [seconds for rank in ranks for seconds in rank.first_tokens_s],
        [request for rank in ranks for request in rank.queued],
        sum(rank.tokens_per_s for rank in ranks),
        [pause for rank in ranks for pause in rank.pauses],
        len(ranks),
        [seconds for rank in ranks for seconds in rank.away_s],
    )


def _in_lockstep(group: Sequence[Observation]) -> list[Step]:
    """A group's step is as slow as its busiest rank's, so one rank's prompt holds up all."""
    if len(group) == 1:
        return list(group[0].steps)
    together: list[list[Step]] = []
    for step in sorted(step for rank in group for step in rank.steps):
        if together and step.ended_at - together[-1][0].ended_at <= step.seconds / 2:
            together[-1].append(step)
        elif together and not step.seconds and len(together[-1]) < len(group):
            together[-1].append(step)  # A rank that was idle does not know when its step began.
        else:
            together.append([step])
    return [Step(*map(max, zip(*steps, strict=True))) for steps in together]


def long_pause_s(target_s: float) -> float:
    """From this length on, one stream's pause matters, whatever the percentile says."""
    return max(1, 10 * target_s)


def p90(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(0.9 * len(values)) - 1] if values else 0


def p90_step(steps: Sequence[Step]) -> Step:
    """The step that only a tenth of the tokens waited longer than."""
    slower = sum(step.streams for step in steps) / 10
    for step in sorted(steps, key=attrgetter("seconds"), reverse=True):
        if (slower := slower - step.streams) < 0:
            return step
    raise ValueError("There are no steps with streams.")


@dataclass
class Window:
    """The latest steps of one kind: those of a few seconds, or more if that is too few."""

    _batches: deque[tuple[float, Sequence[Step]]] = field(default_factory=deque)
    _count: int = 0

    def add(self, now: float, steps: Sequence[Step]) -> list[Step]:
        """Returns the window, or nothing if it has too few steps or no new one."""
        batches = self._batches
        batches.append((now, steps))
        self._count += len(steps)
        while True:
            age_s, size = now - batches[0][0], len(batches[0][1])
            if age_s < (_RECENT_S if self._count - size >= FEWEST_STEPS else MAX_AGE_S):
                break
            batches.popleft()
            self._count -= size
        is_telling = steps and self._count >= FEWEST_STEPS
        return [step for _, batch in batches for step in batch] if is_telling else []


@dataclass(frozen=True)
class Observed:
    """90th percentiles over the last few seconds. None while there is too little to tell."""

    itl_ms: float | None = None
    ttft_ms: float | None = None
    queued: int = 0
    paused: int = 0
    """The streams that have begun, and now get no tokens."""


class Latencies:
    def __init__(self) -> None:
        self.slow_step: Step | None = None
        """The step at the 90th percentile of those with no background work, if it is known."""
        self._steps = Window()
        self._first_tokens: deque[tuple[float, float]] = deque()

    @property
    def served(self) -> int:
        """How many requests got their first token lately."""
        return len(self._first_tokens)

    def add(self, now: float, seen: Observation) -> Observed:
        timed = [step for step in seen.steps if step.streams]
        steps = self._steps.add(now, [*timed, *_pauses_as_steps(now, seen)])
        slow = self.slow_step = p90_step(steps) if steps else None
        if len(plain := without_background(steps)) < len(steps):
            self.slow_step = p90_step(plain) if len(plain) >= FEWEST_STEPS else None
        first_tokens = self._first_tokens
        first_tokens.extend((now, seconds) for seconds in seen.first_tokens_s)
        while first_tokens and now - first_tokens[0][0] >= _FIRST_TOKENS_S:
            first_tokens.popleft()
        # A queue that does not move gives no first tokens, but its waits count all the same.
        queued_s = [request.waited_s for request in seen.queued]
        served_s = [seconds for _, seconds in first_tokens]
        # Only long prompts go away, so by themselves they are no sample of all requests.
        ttft_s = max(p90(served_s), p90(queued_s), p90([*served_s, *seen.away_s]))
        return Observed(
            round(1000 * slow.seconds, 1) if slow else None,
            round(1000 * ttft_s, 1) if first_tokens or queued_s or seen.away_s else None,
            len(queued_s),
            len(seen.pauses),
        )


def _pauses_as_steps(now: float, seen: Observation) -> list[Step]:
    """Each pause as a step of no tokens, which weighs as much as the tokens that it has missed.

    As one gap among thousands, even a pause of minutes would never reach a percentile.
    """
    missed = max(1, round(sum(1 / step.stages for step in seen.steps) / seen.ranks))
    return [Step(now, pause.seconds, streams=missed, tokens=0) for pause in seen.pauses]
