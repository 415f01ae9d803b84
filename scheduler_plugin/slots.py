"""Who may take a slot: ordinary requests, probes, and continuations that inherit one."""

from enum import IntEnum
from typing import TYPE_CHECKING

from scheduler_plugin.hints import Hints, Lane

if TYPE_CHECKING:
    from vllm.v1.request import Request


class Standing(IntEnum):
    """The order of admission. Whoever cannot get a slot has nobody behind them who could."""

    HEIR = 0
    """A continuation for which its parent's slot is being kept."""

    PROBE = 1

    CONTINUATION = 2
    """A continuation whose parent still runs, or whose parent's slot has gone to another."""

    BACKLOG = 3


class Slots:
    """Tracks the requests that pass the backlog, and counts the slots they may take.

    `running` is the scheduler's batch. `paused` counts its streaming-input sessions that await
    input, which are outside the batch but keep their slots.
    """

    def __init__(self, max_num_seqs: int, probe_slots: int) -> None:
        self.max_num_seqs = max_num_seqs
        self.probe_slots = probe_slots
        self._probes: set[Request] = set()
        self._parent_of: dict[Request, str | None] = {}  # Continuations not yet admitted.
        self._heirs: set[Request] = set()
        self._last_batch: list[Request] = []

    def add(self, request: "Request", hints: Hints) -> None:
        if hints.lane is Lane.PROBE:
            self._probes.add(request)
        elif hints.lane is Lane.CONTINUATION:
            self._parent_of[request] = hints.parent

    def standing(self, request: "Request") -> Standing:
        if request in self._heirs:
            return Standing.HEIR
        if request in self._probes:
            return Standing.PROBE
        return Standing.CONTINUATION if request in self._parent_of else Standing.BACKLOG

    def begin_step(self) -> list["Request"]:
        """Pass on the slots that parents gave up since the last step; return the new heirs."""
        self._probes = {probe for probe in self._probes if not probe.is_finished()}
        self._forget_continuations([child for child in self._parent_of if child.is_finished()])
        if not self._parent_of:
            return []
        vacated = {request.request_id for request in self._last_batch if request.is_finished()}
        heirs = []
        for child, parent in self._parent_of.items():
            if parent in vacated:
                vacated.remove(parent)
                heirs.append(child)
        self._heirs.update(heirs)
        return heirs

    def end_step(self, running: list["Request"]) -> None:
        """Once admitted, a continuation is an ordinary request."""
        if self._parent_of:
            self._forget_continuations([child for child in running if child in self._parent_of])
        self._last_batch = [r for r in running if r not in self._probes]

    def release_kept_slots(self) -> None:
        self._heirs.clear()

    def num_probes(self, running: list["Request"]) -> int:
        return len(self._probes.intersection(running)) if self._probes else 0

    def only_backlog_waits(self, running: list["Request"]) -> bool:
        return not self._parent_of and self.num_probes(running) == len(self._probes)

    def num_active_probe_slots(self) -> int:
        """The probe slots that are taken or wanted."""
        return min(len(self._probes), self.probe_slots)

    def admits(self, request: "Request", running: list["Request"], paused: int) -> bool:
        standing = self.standing(request)
        if standing is Standing.HEIR:
            return True
        taken = len(running) + paused + len(self._heirs.difference(running))
        ordinary = taken - self.num_probes(running)
        if standing is Standing.PROBE:
            # While a lowered limit drains, the probe slots lie above the requests still running.
            return taken < max(ordinary, self.max_num_seqs) + self.probe_slots
        return ordinary < self.max_num_seqs and taken < self.max_num_seqs + self.probe_slots

    def _forget_continuations(self, children: list["Request"]) -> None:
        for child in children:
            del self._parent_of[child]
            self._heirs.discard(child)
