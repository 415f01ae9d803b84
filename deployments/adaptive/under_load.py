"""An AdaptiveCompute replica's side of the autopilot: the cut in force, and whom it applies to."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from cluster.control.autopilot.service import LEASE_S
from cluster.messages import Chains, Cut, ExitReason, LoopOptions, Probe
from deployments.adaptive.chain import Chain
from deployments.adaptive.methods import method_for

_NO_CUT = Cut()


class Shedding:
    def __init__(self) -> None:
        self._cut, self._ends_at = _NO_CUT, -math.inf
        self._running: set[UnderLoad] = set()

    @property
    def cut(self) -> Cut:
        return self._cut if time.monotonic() < self._ends_at else _NO_CUT

    async def apply_cut(self, cut: Cut) -> None:
        self._cut, self._ends_at = cut, time.monotonic() + LEASE_S

    async def cuttable_chains(self) -> Chains:
        thinking = (each.chain.thinking_tokens for each in self._running if not each.has_exited)
        cut = sum(each.has_exited and each.is_over_the_cap for each in self._running)
        return Chains(tuple(filter(None, thinking)), cut)

    @contextmanager
    def watching(self, chain: Chain, options: LoopOptions | None) -> Iterator["UnderLoad"]:
        is_cuttable = options is not None and options.under_load is not None
        request = UnderLoad(self if is_cuttable else Shedding(), chain)
        if is_cuttable:
            self._running.add(request)
        try:
            yield request
        finally:
            self._running.discard(request)


@dataclass(eq=False)
class UnderLoad:
    """What the cut in force means for one request."""

    shedding: Shedding
    chain: Chain
    has_exited: bool = False
    is_over_the_cap: bool = False
    has_met_a_cap: bool = False

    def must_close(self) -> bool:
        """Call this after each step."""
        if (cap := self.shedding.cut.thinking_cap) is not None:
            self.has_met_a_cap = True
            self.is_over_the_cap |= self.chain.thinking_tokens >= cap
        return self.is_over_the_cap


def _loosened(options: LoopOptions, cut: Cut) -> LoopOptions:
    if cut.effort is None or not (values := (options.under_load or {}).get(cut.effort)):
        return options
    threshold, window = map(min, values, (options.threshold, options.window))
    return replace(options, threshold=threshold, window=int(window))


def exit_reason(probes: Sequence[Probe], options: LoopOptions, cut: Cut) -> ExitReason | None:
    """Why the thinking ends at the last of `probes`, if it does."""
    if method_for(_loosened(options, cut)).is_settled(probes):
        return "settled"
    if cut.confidence is None or not options.under_load:
        return None
    is_likely = method_for(replace(options, threshold=cut.confidence)).is_settled(probes)
    return "load" if is_likely else None
