"""The waiting queue: probes and continuations first, then the backlog.

The backlog is shared fairly between accounts, and the policy orders each account's own requests.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain

from vllm.v1.core.sched.request_queue import FCFSRequestQueue, RequestQueue
from vllm.v1.request import Request, RequestStatus

from scheduler_plugin.policies import Policy, fcfs
from scheduler_plugin.shares import Account, Shares
from scheduler_plugin.slots import AdmissionClass, Slots


def account_of(request: Request) -> Account:
    """The scheduler keeps the hints on each request that it is given."""
    return request.hints.account


class RankedQueue(RequestQueue):
    """Lowest rank first, then by arrival."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._heap: list[tuple[float, float, str, Request]] = []

    def add_request(self, request: Request) -> None:
        self.add_with_rank(request, self._policy(request))

    prepend_request = add_request

    def add_with_rank(self, request: Request, rank: float) -> None:
        heapq.heappush(self._heap, (rank, request.arrival_time, request.request_id, request))

    def prepend_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.add_request(request)

    def peek_request(self) -> Request:
        return self._heap[0][-1]

    def pop_request(self) -> Request:
        return heapq.heappop(self._heap)[-1]

    def remove_request(self, request: Request) -> None:
        self.remove_requests([request])

    def remove_requests(self, requests: Iterable[Request]) -> None:
        leaving = set(requests)
        self._heap = [entry for entry in self._heap if entry[-1] not in leaving]
        heapq.heapify(self._heap)

    def __bool__(self) -> bool:
        return bool(self._heap)

    def __len__(self) -> int:
        return len(self._heap)

    def __iter__(self) -> Iterator[Request]:
        return (entry[-1] for entry in sorted(self._heap))


def move_to_the_front(request: Request, backlog: RequestQueue) -> None:
    """Put a request first in its account's backlog, whatever the policy says."""
    backlog.remove_request(request)
    if isinstance(backlog, RankedQueue):
        backlog.add_with_rank(request, -math.inf)
    else:
        backlog.prepend_request(request)


class FairQueue(RequestQueue):
    """A queue for each account. The next request is that of the account whose turn it is."""

    def __init__(self, shares: Shares, policy: Policy, takes_slots: bool = True) -> None:
        self.by_account: dict[Account, RequestQueue] = {}
        """No queue in it is empty."""
        self._shares, self._policy, self._takes_slots = shares, policy, takes_slots

    def add_request(self, request: Request) -> None:
        queue = self._queue_for(request)
        # Its client's stream has begun, or it has had its wait.
        if request.hints.lane.replaces_parent or request.is_back:
            queue.prepend_request(request)
        else:
            queue.add_request(request)

    def prepend_request(self, request: Request) -> None:
        self._queue_for(request).prepend_request(request)

    def prepend_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.prepend_request(request)

    def peek_request(self) -> Request:
        return self.by_account[self._next_account()].peek_request()

    def pop_request(self) -> Request:
        account = self._next_account()
        request = self.by_account[account].pop_request()
        if not self.by_account[account]:
            del self.by_account[account]
        if self._takes_slots:
            self._shares.note_started(account)
        return request

    def remove_request(self, request: Request) -> None:
        self.remove_requests([request])

    def remove_requests(self, requests: Iterable[Request]) -> None:
        leaving = set(requests)
        for account in self.by_account.keys() & set(map(account_of, leaving)):
            self.by_account[account].remove_requests(leaving)
            if not self.by_account[account]:
                del self.by_account[account]

    def __bool__(self) -> bool:
        return bool(self.by_account)

    def __len__(self) -> int:
        return sum(map(len, self.by_account.values()))

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(self.by_account.values())

    def _queue_for(self, request: Request) -> RequestQueue:
        if (account := account_of(request)) not in self.by_account:
            is_fcfs = self._policy is fcfs
            self.by_account[account] = FCFSRequestQueue() if is_fcfs else RankedQueue(self._policy)
        return self.by_account[account]

    def _next_account(self) -> Account:
        if not self.by_account:
            raise IndexError("The queue is empty.")
        return min(self.by_account, key=self._shares.turn)


class LanedQueue(RequestQueue):
    """One lane for each `AdmissionClass`, emptied in that order.

    vLLM admits from a queue for as long as the queue is truthy. This one is falsy, even if it holds
    requests, when `may_admit` refuses the first of each lane. That keeps ordinary requests out of
    a free probe slot.
    """

    def __init__(self, slots: Slots, shares: Shares, may_admit: Callable[[Request], bool]) -> None:
        self._slots, self._shares = slots, shares
        self._may_admit = may_admit
        self._lanes: list[RequestQueue] = [FCFSRequestQueue() for _ in AdmissionClass]
        self._lanes[AdmissionClass.PROBE] = FairQueue(shares, fcfs, takes_slots=False)
        self._lanes[AdmissionClass.BACKLOG] = self._backlog = FairQueue(shares, fcfs)

    def backlogs(self) -> Mapping[Account, RequestQueue]:
        """The backlog of each account that has one."""
        return self._backlog.by_account

    def order_by(self, policy: Policy) -> None:
        """Put the backlog in the order of `policy`."""
        backlog = sorted(self._backlog, key=_preempted_first_then_by_arrival)
        self._lanes[AdmissionClass.BACKLOG] = self._backlog = FairQueue(self._shares, policy)
        for request in backlog:
            self._backlog.add_request(request)

    def promote(self, continuation: Request) -> None:
        """Move a continuation that was just given its parent's slot to the first lane.

        Does nothing if it waits in another queue.
        """
        if continuation in (lane := self._lanes[AdmissionClass.CONTINUATION_WITHOUT_SLOT]):
            lane.remove_request(continuation)
            self.add_request(continuation)

    def add_request(self, request: Request) -> None:
        self._lane_of(request).add_request(request)

    def prepend_request(self, request: Request) -> None:
        self._lane_of(request).prepend_request(request)

    def prepend_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.prepend_request(request)

    def peek_request(self) -> Request:
        return self._front_lane().peek_request()

    def pop_request(self) -> Request:
        return self._front_lane().pop_request()

    def remove_request(self, request: Request) -> None:
        self.remove_requests([request])

    def remove_requests(self, requests: Iterable[Request]) -> None:
        leaving = set(requests)
        for lane in filter(None, self._lanes):
            lane.remove_requests(leaving)

    def __bool__(self) -> bool:
        return any(map(self._is_open, self._lanes))

    def __len__(self) -> int:
        return sum(map(len, self._lanes))

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(self._lanes)

    def _lane_of(self, request: Request) -> RequestQueue:
        return self._lanes[self._slots.admission_class(request)]

    def _front_lane(self) -> RequestQueue:
        """A probe that waits for a slot must not hold up a client whose slot is free."""
        lanes = chain(filter(self._is_open, self._lanes), filter(None, self._lanes))
        return next(lanes, self._lanes[AdmissionClass.BACKLOG])

    def _is_open(self, lane: RequestQueue) -> bool:
        return bool(lane) and self._may_admit(lane.peek_request())


def _preempted_first_then_by_arrival(request: Request) -> tuple[bool, float]:
    return request.status != RequestStatus.PREEMPTED, request.arrival_time
