"""The live scheduler. It sets the limits that vLLM's `schedule()` reads, then calls it."""

import copy
from typing import Any

from vllm.config import SchedulerConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import RequestQueue, SchedulingPolicy, TalliedRequestQueue
from vllm.v1.request import Request, RequestStatus

from scheduler_plugin.boot import ProbeRoom, read_boot_config, read_limits
from scheduler_plugin.config import LiveConfig, SchedulerReconfigure, SchedulerStatus
from scheduler_plugin.held_media import HeldMedia
from scheduler_plugin.hints import Lane, read_hints
from scheduler_plugin.kv_use import background_usage, preempted_tokens
from scheduler_plugin.patches.long_prompts import LongPrompts
from scheduler_plugin.policies import Policy, extra_args, fcfs, installed_policies
from scheduler_plugin.queues import LanedQueue, account_of
from scheduler_plugin.slots import Slots
from scheduler_plugin.step_log import StepLog

WAITING_QUEUES = ("waiting", "kv_holding_waiting", "async_kv_waiting")


class LiveMixin(LongPrompts):
    """`compose.make_live` mixes this into a newly built scheduler, and then calls `go_live`."""

    scheduler_config: SchedulerConfig
    max_num_scheduled_tokens: int

    def go_live(self, room: ProbeRoom) -> None:
        # The workers may share vLLM's config object, and must keep seeing the boot sizes.
        self._boot_scheduler_config = self.scheduler_config
        self.scheduler_config = copy.copy(self.scheduler_config)
        self._token_capacity = self.max_num_scheduled_tokens

        self._policies = installed_policies()
        self._limits = read_limits(self, room, self._policies)
        self._boot_config = read_boot_config(self, self._limits)
        self._version = self._applied_at_step = 0

        self.start_side_requests(room.pacing)
        self.start_sharing()
        self.start_long_prompts()
        self.held_media = HeldMedia()
        self.step_log = StepLog(self._limits.tokens_per_decode, self.requests)
        self._slots = Slots(self._limits.ceiling.max_num_seqs, room.slots)
        self._is_scheduling = self._admits_by_class = False
        self._rank: Policy | None = None
        self._laned_queues = [
            LanedQueue(self._slots, self.shares, self._may_admit) for _ in WAITING_QUEUES
        ]
        tally = self.queued_workload_tally
        for name, queue in zip(WAITING_QUEUES, self._laned_queues, strict=True):
            setattr(self, name, queue if tally is None else TalliedRequestQueue(queue, tally))
        self._apply(self._boot_config)

    def reconfigure(self, change: SchedulerReconfigure, version: int | None = None) -> None:
        """Apply all of `change`, or raise `ReconfigureError` and apply none. Call between steps."""
        if version is None:
            version = self._version + 1
        if version < self._version:
            return
        config = self._live_config.merged(change)
        if (version, config) == (self._version, self._live_config):
            return
        self._limits.check(config)
        self._apply(config)
        self._version, self._applied_at_step = version, self.current_step

    def live_status(self) -> SchedulerStatus:
        running, waiting = self.get_request_counts()
        return SchedulerStatus(
            version=self._version,
            config=self._live_config,
            boot=self._boot_config,
            limits=self._limits,
            running=running,
            waiting=waiting,
            steps=self.current_step,
            applied_at_step=self._applied_at_step,
            probe_prefill_tokens=self.side_prefill_tokens,
            background_running=self.count_background(self.running),
            background_kv_usage=background_usage(self.kv_cache_manager, self.running),
            preempted_tokens=preempted_tokens(self._laned_queues),
            background_waiting=sum(
                len(backlog)
                for queue in self._laned_queues
                for account, backlog in queue.backlogs().items()
                if account.is_background
            ),
            displaced=self.displaced,
            held_for_transfer=self.count_held_for_transfer(),
        )

    def add_request(self, request: Request) -> None:
        # A known id is not a new request: it brings more input for a streaming session.
        if request.request_id not in self.requests:
            self.join(request, hints := read_hints(extra_args(request)))
            self.note_arrival(request)
            if self.must_take_its_turn(hints):
                self.finish_requests(hints.parent or "", RequestStatus.FINISHED_ABORTED)
            elif hints.lane is not Lane.NORMAL:
                self._slots.add(request, hints)
                self.add_side_request(request, hints)
        self.held_media.share(request)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        for continuation in self._slots.begin_step():
            for queue in self._laned_queues:
                queue.promote(continuation)
        self.share_adapter_slots()
        free_slots = self._slots.num_free(self.running, self.num_waiting_for_streaming_input)
        self.hand_back_long_prompts(free_slots)
        self.share_out(free_slots)
        self._set_vllms_order()
        self._limit_tokens()
        self._limit_prefill_chunks()
        self._limit_admission()

        self._is_scheduling = True
        output = super().schedule(*args, **kwargs)

        self._is_scheduling = self._admits_by_class = False
        self.charge_step(output)
        self._slots.end_step(self.running)
        if not self.running and self.kv_holding_waiting:
            # Avoid a deadlock: a continuation with a reserved slot may need the KV blocks of a
            # waiting request, which in turn needs that slot.
            self._slots.cancel_reservations()
        return output

    def update_from_output(self, scheduler_output: SchedulerOutput, *args: Any) -> Any:
        self.step_log.add(scheduler_output, self.kv_cache_manager.usage)
        return super().update_from_output(scheduler_output, *args)

    def _apply(self, config: LiveConfig) -> None:
        self._slots.max_num_seqs = config.max_num_seqs
        self._token_budget = config.max_num_batched_tokens
        self._use_policy(config.policy)
        self._live_config = config

    def _use_policy(self, name: str) -> None:
        rank = self._policies[name]
        if rank is self._rank:
            return
        self._rank = rank
        for queue in self._laned_queues:
            queue.order_by(rank)
        self._serves_by_priority = name == "priority"
        self._set_vllms_order()

    def _set_vllms_order(self) -> None:
        """Neither priorities nor cached prefixes may put one account's requests before another's.

        vLLM reads `policy` to choose whom to preempt: the lowest priority, or the batch's last.
        """
        is_one_account = not self.shares.is_contested
        by_priority = self._serves_by_priority and is_one_account
        self.policy = SchedulingPolicy.PRIORITY if by_priority else SchedulingPolicy.FCFS
        may_reorder = self._rank is fcfs and self.cache_config.enable_prefix_caching
        # Requests with a cached prefix would otherwise keep passing an adapter slot's claimant.
        may_reorder = may_reorder and not self.adapter_slots.claimant
        window = self.scheduler_config.cache_aware_admission_window
        self.cache_aware_window = window if may_reorder and is_one_account else 0

    def _limit_tokens(self) -> None:
        """Set this step's token budget, raised if a running request would otherwise get no token.

        That can happen when more than `max_num_seqs` requests run: just after the limit was
        lowered, or when probes use their extra slots.
        """
        per_request = self._limits.tokens_per_decode
        probes = min(self._slots.num_probes(self.running), self._slots.probe_slots)
        ordinary = (len(self.running) - probes) * per_request
        needed = min(ordinary, self._limits.ceiling.max_num_batched_tokens)
        needed += self._slots.num_active_probe_slots() * per_request
        budget = min(max(self._token_budget, needed), self._token_capacity)

        self.max_num_scheduled_tokens = budget
        # vLLM takes drafting slots and adaptive prefill shares from `max_num_batched_tokens`, so
        # that setting must change by as much as the budget does.
        boot_budget = self._boot_scheduler_config.max_num_batched_tokens
        self.scheduler_config.max_num_batched_tokens = boot_budget - self._token_capacity + budget

    def _limit_prefill_chunks(self) -> None:
        """Keep a long prompt from taking the tokens of those that we put last in the batch."""
        limits, longest = self._limits, self._live_config.long_prefill_token_threshold
        probes = self._slots.num_active_probe_slots()
        if limits.chunked_prefill and (probes or self.shares.is_contested):
            others = len(self.running) - self._slots.num_probes(self.running) - 1 + probes
            room = self.max_num_scheduled_tokens - others * limits.tokens_per_decode
            room = max(room, limits.min_chunk_tokens, limits.tokens_per_decode)
            longest = min(longest or room, room)
        self.scheduler_config.long_prefill_token_threshold = longest

    def _limit_admission(self) -> None:
        """Set how many requests may run. vLLM lets any above that number finish."""
        slots = self._slots
        if slots.only_backlog_waits(self.running):
            self.max_num_active_reqs = slots.max_num_seqs + slots.num_active_probe_slots()
        else:
            # Each admission class has a different limit, and vLLM takes only one. So give vLLM the
            # highest, and let the queues ask `_may_admit` about each request.
            self.max_num_active_reqs = self._limits.ceiling.max_num_seqs + slots.probe_slots
            self._admits_by_class = True

    def _may_admit(self, request: Request) -> bool:
        if self._is_scheduling and self.is_held_back(request):
            return False
        return not self._admits_by_class or self._slots.admits(
            request, self.running, self.num_waiting_for_streaming_input
        )

    def _next_waiting_queue(self, take_async_kv: bool) -> RequestQueue:
        """With a KV connector there are two queues. vLLM would choose without lanes or ranks."""
        if not (take_async_kv and self.async_kv_waiting and self.waiting):
            return super()._next_waiting_queue(take_async_kv)
        rank = self._policies[self._live_config.policy]

        def place_of_head(queue: RequestQueue) -> tuple[Any, ...]:
            head = queue.peek_request()
            turn = self.shares.turn(account_of(head))
            return self._slots.admission_class(head), turn, rank(head), head.arrival_time

        return min(self.waiting, self.async_kv_waiting, key=place_of_head)
