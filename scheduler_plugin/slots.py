"""Decides which waiting requests may take a slot, which is one place in the running batch.

Ordinary requests share `max_num_seqs` slots. Probes have extra slots of their own. A continuation
takes over the slot of its parent, the request that it replaces.
"""

from enum import IntEnum
from typing import TYPE_CHECKING

from scheduler_plugin.hints import Hints, Lane

if TYPE_CHECKING:
    from vllm.v1.request import Request


class AdmissionClass(IntEnum):
    """Waiting requests are admitted class by class, lowest first."""

    CONTINUATION_WITH_SLOT = 0
    """A continuation whose parent has just ended. The parent's slot is reserved for it."""

    PROBE = 1

    CONTINUATION_WITHOUT_SLOT = 2
    """A continuation whose parent still runs, or whose parent's slot went to another request."""

    BACKLOG = 3
    """Every other request, in the order of the policy."""


class Slots:
    """Tracks probes and continuations, which go before the backlog, and counts the free slots.

    `running` is the scheduler's batch. `paused` counts its streaming-input sessions that await
    input, which are outside the batch but keep their slots.
    """

    def __init__(self, max_num_seqs: int, probe_slots: int) -> None:
        self.max_num_seqs = max_num_seqs
        self.probe_slots = probe_slots
        self._probes: set[Request] = set()
        self._parent_of: dict[Request, str | None] = {}  # Continuations not yet admitted.
        self._with_reserved_slot: set[Request] = set()
        self._last_batch: list[Request] = []

    def add(self, request: "Request", hints: Hints) -> None:
        if hints.lane is Lane.PROBE:
            self._probes.add(request)
        elif hints.lane.replaces_parent:
            self._parent_of[request] = hints.parent

    def admission_class(self, request: "Request") -> AdmissionClass:
        if request in self._with_reserved_slot:
            return AdmissionClass.CONTINUATION_WITH_SLOT
        if request in self._probes:
            return AdmissionClass.PROBE
        if request in self._parent_of:
            return AdmissionClass.CONTINUATION_WITHOUT_SLOT
        return AdmissionClass.BACKLOG

    def begin_step(self) -> list["Request"]:
        """Reserve each slot that a parent has left since the last step for its continuation.

        Returns the continuations that got a slot in this way.
        """
        self._probes = {probe for probe in self._probes if not probe.is_finished()}
        self._forget_continuations([child for child in self._parent_of if child.is_finished()])
        if not self._parent_of:
            return []
        vacated = {request.request_id for request in self._last_batch if request.is_finished()}
        given_a_slot = []
        for child, parent in self._parent_of.items():
            if parent in vacated:
                vacated.remove(parent)
                given_a_slot.append(child)
        self._with_reserved_slot.update(given_a_slot)
        return given_a_slot

    def end_step(self, running: list["Request"]) -> None:
        """Once admitted, a continuation is an ordinary request."""
        if self._parent_of:
            self._forget_continuations([child for child in running if child in self._parent_of])
        self._last_batch = [r for r in running if r not in self._probes]

    def cancel_reservations(self) -> None:
        """The continuations that had a slot reserved then wait for any free one."""
        self._with_reserved_slot.clear()

    def num_probes(self, running: list["Request"]) -> int:
        return len(self._probes.intersection(running)) if self._probes else 0

    def only_backlog_waits(self, running: list["Request"]) -> bool:
        return not self._parent_of and self.num_probes(running) == len(self._probes)

    def num_active_probe_slots(self) -> int:
        """How many probe slots the running and the waiting probes need."""
        return min(len(self._probes), self.probe_slots)

    def num_free(self, running: list["Request"], paused: int) -> int:
        """The ordinary slots that are free. Below 0 just after `max_num_seqs` is lowered."""
        reserved = self._with_reserved_slot and self._with_reserved_slot.difference(running)
        return self.max_num_seqs - len(running) - paused - len(reserved) + self.num_probes(running)

    def admits(self, request: "Request", running: list["Request"], paused: int) -> bool:
        admission_class = self.admission_class(request)
        if admission_class is AdmissionClass.CONTINUATION_WITH_SLOT:
            return True
        ordinary = self.max_num_seqs - self.num_free(running, paused)
        taken = ordinary + self.num_probes(running)
        if admission_class is AdmissionClass.PROBE:
            # Beyond their own slots, probes leave as many free for the clients that may come.
            return taken - ordinary < self.probe_slots or taken < self.max_num_seqs
        return ordinary < self.max_num_seqs and taken < self.max_num_seqs + self.probe_slots

    def _forget_continuations(self, children: list["Request"]) -> None:
        for child in children:
            del self._parent_of[child]
            self._with_reserved_slot.discard(child)
