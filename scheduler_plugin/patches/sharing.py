"""Share a rank between tenants, and between ordinary and background work.

`shares.py` decides whose turn it is. This applies that to the three things that requests compete
for: slots, KV blocks, and a step's tokens for prompts. With one account, it does nothing.
It also applies `adapter_slots.py`, which holds within one account too.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from scheduler_plugin.adapter_slots import WAITS_FOR_ROOM, AdapterSlots
from scheduler_plugin.hints import Hints, Lane
from scheduler_plugin.patches.side_requests import SideRequests
from scheduler_plugin.queues import LanedQueue, account_of
from scheduler_plugin.shares import MOST_DISPLACED, NO_TENANT, Account, Shares
from scheduler_plugin.step_log import StepLog

_BACKGROUND_LEASE_S = 5


class Sharing(SideRequests):
    step_log: StepLog
    _laned_queues: list[LanedQueue]
    _serves_by_priority: bool

    def start_sharing(self) -> None:
        self.shares = Shares()
        self.adapter_slots = AdapterSlots()
        self.displaced: Counter[str] = Counter()
        """How many requests have given way, by whether as `background` or for their `share`."""
        self._background_slots, self._background_limit_ends_at = 0, -math.inf
        self._short_of_blocks: Request | None = None
        """The request that vLLM tried to admit last. If it still waits, it found no blocks."""
        self._looked_up: Request | None = None
        self._prefill_turn: Account | None = None
        self._turn_went_unused = False

    def join(self, request: Request, hints: Hints) -> None:
        """Call this before `add_request`."""
        request.hints = hints
        self.shares.join(hints.account, hints.weight)

    def must_take_its_turn(self, hints: Hints) -> bool:
        """A continuation with no slot to inherit passes only its own account's queue."""
        if not hints.lane.replaces_parent:
            return False
        parent = self.requests.get(hints.parent or "")
        inherits = parent is not None and parent.status == RequestStatus.RUNNING
        return not inherits and (self.shares.is_contested or hints.account != NO_TENANT)

    def limit_background(self, slots: int | None) -> None:
        """Run at most `slots` background requests, until a few seconds pass with no call."""
        self._background_slots = slots or 0
        lease_s = -math.inf if slots is None else _BACKGROUND_LEASE_S
        self._background_limit_ends_at = time.monotonic() + lease_s

    def count_background(self, requests: Iterable[Request]) -> int:
        return sum(account_of(each).is_background for each in requests if not self._is_probe(each))

    def is_held_back(self, request: Request) -> bool:
        """Whether a request must go on waiting in this step, even if a slot is free."""
        if request.request_id in self.reset_preempted_req_ids:
            return True  # The workers would get its end and its return in one step.
        is_limited = account_of(request).is_background and request not in self._side
        return is_limited and self._background_room() <= 0

    def share_adapter_slots(self) -> None:
        """Call this before the free slots are counted, as it may displace background work."""
        if not self.lora_config:
            return
        heads = [each for each in self._side if not self._is_probe(each)]
        for queue in self._laned_queues:
            heads += (backlog.peek_request() for backlog in queue.backlogs().values())
        giving_way = self.adapter_slots.begin_step(self.lora_config.max_loras, self.running, heads)
        for request in self._first_to_go(giving_way):
            self._displace(request)

    def share_out(self, free_slots: int) -> None:
        """Call this before `schedule`. `free_slots` is below 0 while a lowered limit drains."""
        self._prefill_turn = None
        if (room := min(self._background_room(), free_slots)) < 0:
            background = [each for each in self.running if account_of(each).is_background]
            for request in self._first_to_go(background)[:-room]:
                self._displace(request)
                free_slots += 1
        if not self.shares.is_contested:
            return
        running = self._running_by_account()
        self.shares.count_running({account: len(each) for account, each in running.items()})
        waiting = self._startable_by_account()
        blocked, self._short_of_blocks = self._short_of_blocks, None
        if blocked and blocked.status in WAITS_FOR_ROOM:
            self._make_room_in_the_cache(blocked, running)
            del waiting[account_of(blocked)]
        if free_slots <= 0:
            for giver in self.shares.make_room(waiting, MOST_DISPLACED):
                free_slots += self._displace_one_of(running[giver])
        self._choose_prefill_turn(waiting if free_slots > 0 else ())
        self._put_the_leader_last()

    def charge_step(self, output: SchedulerOutput) -> None:
        """Call this after `schedule`."""
        if not self.shares.is_contested:
            return
        prompts, outputs = Counter[Account](), Counter[Account]()
        for request_id, size in output.num_scheduled_tokens.items():
            request = self.requests[request_id]
            account, start = account_of(request), request.num_computed_tokens - size
            if start >= request.num_tokens - 1 and request.num_output_tokens:
                outputs[account] += size
            else:  # A request pays once for its tokens, however often it is preempted.
                prompts[account] += 0 if request.num_output_tokens else size
        for account in prompts.keys() | outputs.keys():
            self.shares.charge(account, prompts[account], outputs[account])
        self._turn_went_unused = bool(self._prefill_turn) and self._prefill_turn not in prompts
        self.shares.level({each for queue in self._laned_queues for each in queue.backlogs()})

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """With False, vLLM skips the request and goes on to those behind it."""
        is_ready = super()._handle_blocked_waiting_request(request)
        if not self.adapter_slots.claimant:
            return is_ready
        self.adapter_slots.note_reached(request)
        return is_ready and not self._yields_to_a_claim(request)

    def _yields_to_a_claim(self, request: Request) -> bool:
        """Whether a request must wait for the claimant of an adapter slot.

        To avoid a deadlock, side requests never do, nor those that hold KV blocks, nor any on an
        idle rank.
        """
        if not (self.running and self.adapter_slots.is_in_the_way(request)):
            return False
        return not (request in self._side or self._holds_kv_blocks(request))

    def _reserve_prefill_lookahead(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int
    ) -> int:
        tokens = super()._reserve_prefill_lookahead(request, num_computed_tokens, num_new_tokens)
        if request in self._side:
            return tokens
        if request.status != RequestStatus.RUNNING:
            self._short_of_blocks = request if tokens else None
        elif request.is_prefill_chunk and self._prefill_turn not in (None, account_of(request)):
            return 0
        return tokens

    def _get_local_prefix_cache_hit(self, request: Request, *args: Any) -> Any:
        self._looked_up = request
        return super()._get_local_prefix_cache_hit(request, *args)

    def _inflight_prefill_reserved_blocks(self) -> int:
        """vLLM calls this before it allocates for a load, which needs no tokens of the step."""
        if self._looked_up not in self._side:
            self._short_of_blocks = self._looked_up
        return super()._inflight_prefill_reserved_blocks()

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.shares.leave(account_of(request))
        if request is self._short_of_blocks:
            self._short_of_blocks = None
        self._looked_up = None
        return super()._free_request(request, *args, **kwargs)

    def _counts_as_preempted(self, request: Request) -> bool:
        return not (self._is_probe(request) or account_of(request).is_background)

    def _may_preempt_for(self, answer: Request, victim: Request) -> bool:
        return account_of(victim).is_background or not account_of(answer).is_background

    def _background_room(self) -> int:
        if time.monotonic() >= self._background_limit_ends_at:
            return self.max_num_running_reqs
        return self._background_slots - self.count_background(self.running)

    def _running_by_account(self) -> dict[Account, list[Request]]:
        running = defaultdict(list)
        for request in self.running:
            if not self._is_probe(request):
                running[account_of(request)].append(request)
        return running

    def _startable_by_account(self) -> Counter[Account]:
        """How many requests wait, of the accounts whose next one needs nothing but room."""
        waiting = Counter[Account]()
        for queue in self._laned_queues:
            for account, backlog in queue.backlogs().items():
                if self._is_startable(backlog.peek_request()):
                    waiting[account] += len(backlog)
        return waiting

    def _is_startable(self, request: Request) -> bool:
        if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
            if not request.structured_output_request.grammar:
                return False
        elif request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            # vLLM changes this status only once a slot is free.
            if request.request_id not in self.finished_recving_kv_req_ids:
                return False
        elif request.status not in WAITS_FOR_ROOM:
            return False
        if self.adapter_slots.lacks_a_slot(request) or self._yields_to_a_claim(request):
            return False
        return not self.is_held_back(request)

    def _make_room_in_the_cache(
        self, blocked: Request, running: dict[Account, list[Request]]
    ) -> None:
        """Lengths only estimate blocks. If they fall short, the next step asks again."""
        if self.deferred_frees:  # With a KV connector, blocks come free a step or two later.
            return
        free = self.kv_cache_manager.block_pool.get_num_free_blocks() * self.block_size
        held = {
            account: [each.num_computed_tokens for each in self._first_to_go(requests)]
            for account, requests in running.items()
        }
        tokens, taker = blocked.num_tokens, account_of(blocked)
        missing = max(1, tokens - blocked.num_computed_tokens - free)  # It may have loaded some.
        for giver in self.shares.make_room_in_the_cache(taker, tokens, missing, held):
            self._displace_one_of(running[giver])

    def _choose_prefill_turn(self, admissible: Iterable[Account]) -> None:
        """vLLM gives a step's spare tokens to the oldest prompt, however long that one is."""
        prefilling = {
            account_of(each)
            for each in self.running
            if each.is_prefill_chunk and each not in self._side
        }
        if prefilling and not self._turn_went_unused:
            self._prefill_turn = min([*prefilling, *admissible], key=self.shares.turn)

    def _put_the_leader_last(self) -> None:
        """When the cache runs out, vLLM preempts from the end of the batch."""
        most_needed = len(self.running) + self.max_num_scheduled_tokens // self.block_size
        free = self.kv_cache_manager.block_pool.get_num_free_blocks()
        if free >= most_needed * len(self.kv_cache_config.kv_cache_groups):
            return
        if running := self._running_by_account():
            leader = max(running, key=self.shares.standing)
            for request in reversed(self._first_to_go(running[leader])[:MOST_DISPLACED]):
                self.running.remove(request)
                self.running.append(request)

    def _first_to_go(self, requests: Iterable[Request]) -> list[Request]:
        """Answers last. Before them the least urgent, and those with least to compute again."""

        def worth(request: Request) -> tuple[bool, int, float, int]:
            return (
                request.hints.lane is Lane.CONTINUATION,
                -request.priority if self._serves_by_priority else 0,
                -(request.hints.deadline or math.inf),
                request.num_computed_tokens,
            )

        return sorted((each for each in requests if each not in self._side), key=worth)

    def _displace_one_of(self, requests: list[Request]) -> bool:
        """Displace one of `requests`, if any may go, and take it out of that list."""
        if order := self._first_to_go(requests):
            requests.remove(order[0])
            self._displace(order[0])
        return bool(order)

    def _displace(self, request: Request) -> None:
        """Put a request back in the queue. It later goes on from its last token."""
        self.running.remove(request)
        counted = self._num_preempted_reqs
        self._preempt_request(request, time.monotonic(), self.requires_kv_delivery)
        self._num_preempted_reqs = counted  # That count means that the KV cache is too small.
        self.step_log.excuse(request)
        self.displaced["background" if account_of(request).is_background else "share"] += 1
