"""Decides who gets the next of a batch's `max_loras` adapter slots.

vLLM skips a request whose adapter has no slot, and admits later ones, which may keep every slot
busy for ever. So one waiting request at a time has a claim: the least used adapter takes no new
requests until its slot comes free, and the slot is then kept for the claimant.
"""

from collections import defaultdict
from collections.abc import Collection

from vllm.v1.request import Request, RequestStatus

from scheduler_plugin.queues import account_of

GRACE_STEPS = 256
"""How long a claim lets foreground requests pass, so that adapters take turns with full batches."""

WAITS_FOR_ROOM = RequestStatus.WAITING, RequestStatus.PREEMPTED


class AdapterSlots:
    def __init__(self) -> None:
        self.claimant: Request | None = None
        self._waiters: dict[Request, int] = {}
        """Those that found no slot, in that order, each with its steps as the claimant."""
        self._taken: set[int] = set()
        """The adapters in the batch, if they take every slot."""
        self._staying: set[int] = set()
        """The adapters that will take every slot once the claimant runs."""
        self._is_next = self._was_reached = False

    def begin_step(
        self, slots: int, running: list[Request], heads: Collection[Request]
    ) -> list[Request]:
        """Choose the claimant. Returns the background requests that must give way to it.

        `heads` are the requests that are next in their queues. Only these can begin a claim, so
        the policy decides within an account, and accounts take turns.
        """
        users = defaultdict[int, list[Request]](list)
        for request in running:
            if request.lora_request:
                users[_adapter_of(request)].append(request)
        self._taken = set(users) if len(users) >= slots else set()
        self._note_waiters(heads)
        self.claimant, self._was_reached = None, False
        if not self._waiters:
            return []

        first = min(self._waiters, key=lambda each: (_is_background(each), each not in heads))
        users.pop(_adapter_of(first), None)
        leaving = []
        if len(users) >= slots:
            leaving = users.pop(min(users, key=lambda each: (_count_foreground(users[each]), each)))
        is_foreground_in_the_way = _count_foreground(leaving) > 0
        if len(users) + 1 < slots or (_is_background(first) and is_foreground_in_the_way):
            return []
        self.claimant, self._is_next = first, first in heads
        self._staying = {_adapter_of(first), *users}
        self._waiters[first] += 1
        return [] if _is_background(first) or is_foreground_in_the_way else leaving

    def lacks_a_slot(self, request: Request) -> bool:
        """As of the start of this step."""
        is_full = bool(request.lora_request and self._taken)
        return is_full and _adapter_of(request) not in self._taken

    def note_reached(self, request: Request) -> None:
        """Call this for each request that vLLM considers, which it does in the policy's order."""
        self._was_reached |= request is self.claimant

    def is_in_the_way(self, request: Request) -> bool:
        """Whether a request must wait, as it would keep or take the slot that is claimed."""
        claimant = self.claimant
        if not (claimant and request.lora_request) or _adapter_of(request) in self._staying:
            return False
        if _is_background(request) != _is_background(claimant):
            return _is_background(request)
        if request.num_preemptions or self._waiters[claimant] <= GRACE_STEPS:
            return False
        # A claimant that its own account's requests pass may wait for ever, and others must not.
        return self._is_next or (self._was_reached and account_of(request) == account_of(claimant))

    def _note_waiters(self, heads: Collection[Request]) -> None:
        self._waiters = {
            each: steps
            for each, steps in self._waiters.items()
            if not (each.status == RequestStatus.RUNNING or each.is_finished())
        }
        for head in heads:
            if head.status in WAITS_FOR_ROOM and self.lacks_a_slot(head):
                self._waiters.setdefault(head, 0)


def _adapter_of(request: Request) -> int:
    return request.lora_request.lora_int_id


def _is_background(request: Request) -> bool:
    return account_of(request).is_background


def _count_foreground(requests: list[Request]) -> int:
    return len(requests) - sum(map(_is_background, requests))
