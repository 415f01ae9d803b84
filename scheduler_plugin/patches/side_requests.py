"""Fit probes and continuations into a step, so that they cost clients' requests the least.

A probe gives way: it is the first to be preempted, and is refused if it cannot run. A continuation
is a client's answer: it takes over its running parent's KV blocks, and never waits for more.
"""

import sys
import time
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import SchedulingPolicy
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import Request, RequestStatus

from scheduler_plugin.hints import NO_ROOM, NOT_CACHED, Hints, Lane
from scheduler_plugin.pacing import BEAT, Pacing
from scheduler_plugin.patches.parent_cache import Hit, ParentCache
from scheduler_plugin.patches.probed_states import ProbedStates

_PATIENCE = 2 * BEAT
"""How many steps may pass with no token for any probe, before those that wait are refused."""
_CHAINS_PER_PROBE = 16
_QUIET_STEPS = 2048
"""After this many steps with no probe, no blocks are kept free for them."""


class SideRequests(Scheduler):
    running: list[Request]
    _num_preempted_reqs: int

    def start_side_requests(self, pacing: Pacing | None) -> None:
        self._pacing = pacing
        is_sharded = self.dcp_world_size * self.parallel_config.prefill_context_parallel_size > 1
        self._parents = ParentCache(self.kv_cache_manager, is_sharded)
        self._probed_states = ProbedStates(self.kv_cache_manager, 1 + self.num_spec_tokens)
        self._side: dict[Request, Hints] = {}
        """The probes, and the continuations that have yet to compute their prompt."""
        self._inherited: dict[Request, Hit] = {}
        self._given_tokens: list[Request] = []
        """Those that were offered tokens in the last step. Any that still waits found no blocks."""
        self._refusals: dict[Request, str] = {}
        self._resting: Request | None = None
        """An answer needs its blocks, which a KV connector keeps until its last step is back."""
        self._is_beat = False
        self._probe_ran_at = 0
        self._probe_came_at = -_QUIET_STEPS
        self._watermark = self.kv_cache_manager.watermark_blocks
        self.side_prefill_tokens = 0
        """The prompt tokens that have been computed for probes and continuations."""

    def add_side_request(self, request: Request, hints: Hints) -> None:
        """Call this before `add_request`. A continuation ends its parent."""
        self._side[request] = hints
        if hints.lane is Lane.PROBE:
            request.priority = sys.maxsize  # The `priority` policy then preempts it first.
            self._probe_came_at = self.current_step
        elif parent := self.requests.get(hints.parent or ""):
            if parent.status == RequestStatus.RUNNING:
                hit = Hit(*self.kv_cache_manager.get_computed_blocks(request)[:2])
                self._inherited[request] = hit = self._parents.lengthen(hit, request, parent)
                self._parents.hold(hit)
            self.finish_requests(parent.request_id, RequestStatus.FINISHED_ABORTED)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        if self._pacing:  # We asked for the beat, and it must not hold up clients' prompts.
            self._is_beat, throttle_prefills = not throttle_prefills, False
        self._probed_states.begin_step(self.running)
        self._resting = None
        if not self._side:
            self._probe_ran_at = self.current_step
            return super().schedule(throttle_prefills)

        self._forget_finished()
        self._order_for_preemption()
        self._make_room_for_answers()
        self._given_tokens.clear()
        output = super().schedule(throttle_prefills)
        self._count_prefills(output)
        self._refuse_stuck_probes(output)
        for request in list(self._inherited):
            # With nothing running, two continuations could each wait for the other's blocks.
            if request.status == RequestStatus.RUNNING or not self.running:
                self._parents.release(self._inherited.pop(request))
        return output

    def update_from_output(self, *args: Any) -> dict[int, EngineCoreOutputs]:
        outputs = super().update_from_output(*args)
        for probe, reason in self._refusals.items():
            last = EngineCoreOutput(
                probe.request_id, [], finish_reason=FinishReason.ABORT, stop_reason=reason
            )
            if probe.num_preemptions:  # It has computed something, and may not have said so yet.
                last.prefill_stats = probe.take_prefill_stats()
            outputs.setdefault(probe.client_index, EngineCoreOutputs()).outputs.append(last)
        self._refusals.clear()
        return outputs

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        while self._inherited:
            self._parents.release(self._inherited.popitem()[1])
        self._probed_states.release_all()
        return super().reset_prefix_cache(*args, **kwargs)

    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[KVCacheBlocks, int, int, bool]:
        """vLLM calls this for each request that it is about to admit."""
        self.kv_cache_manager.watermark_blocks = self._blocks_to_leave_free(request)
        if max_cache_hit_length is None and request in self._inherited:
            return *self._inherited[request], 0, False
        found = super()._get_local_prefix_cache_hit(request, max_cache_hit_length)
        parent = self.requests.get(self._side.get(request, Hints()).parent or "")
        if max_cache_hit_length is None and parent and parent.status == RequestStatus.RUNNING:
            self._probed_states.hold(request, found[0])
            return *self._parents.lengthen(Hit(*found[:2]), request, parent), found[2], found[3]
        return found

    def _reserve_prefill_lookahead(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int
    ) -> int:
        """vLLM's last word on how many tokens a request gets. With 0, it sits the step out."""
        tokens = super()._reserve_prefill_lookahead(request, num_computed_tokens, num_new_tokens)
        if request.num_computed_tokens and request.status != RequestStatus.RUNNING:
            self.kv_cache_manager.watermark_blocks = self._watermark  # It has loaded its blocks.
        if request not in self._side:
            return 0 if request is self._resting else tokens
        hints, left = self._side[request], request.num_prompt_tokens - num_computed_tokens
        if hints.max_prefill is not None and left > hints.max_prefill:
            self._refusals[request] = NOT_CACHED
            return 0
        if self._pacing:
            tokens = self._pacing.tokens_now(hints.lane, left, tokens, self._is_beat)
        if tokens:
            self._given_tokens.append(request)
        return tokens

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        if self.collect_stats and not self._counts_as_preempted(request):
            self._num_preempted_reqs -= 1

    def _counts_as_preempted(self, request: Request) -> bool:
        """Users read the count of preemptions as that of clients' streams that were held up."""
        return not self._is_probe(request)

    def _may_preempt_for(self, answer: Request, victim: Request) -> bool:
        return True

    def _is_probe(self, request: Request) -> bool:
        return request in self._side and self._side[request].lane is Lane.PROBE

    def _blocks_to_leave_free(self, request: Request) -> int:
        """Without a margin, a queue would take each free block, just when exits are worth most.

        A hybrid model also needs its last states to stay among the free blocks until their probes.
        """
        if request in self._side:
            return 0
        if self.current_step - self._probe_came_at >= _QUIET_STEPS:
            return self._watermark
        blocks_per_probe = len(self.kv_cache_config.kv_cache_groups)
        return max(self._watermark, blocks_per_probe * (2 + len(self.running) // _CHAINS_PER_PROBE))

    def _count_prefills(self, output: SchedulerOutput) -> None:
        for request in self._side:
            if size := output.num_scheduled_tokens.get(request.request_id):
                left_before = request.num_prompt_tokens - (request.num_computed_tokens - size)
                self.side_prefill_tokens += max(0, min(size, left_before))

    def _forget_finished(self) -> None:
        for request in [each for each in self._side if each.is_finished()]:
            del self._side[request]
            if request in self._inherited:
                self._parents.release(self._inherited.pop(request))

    def _order_for_preemption(self) -> None:
        """vLLM preempts from the end of the batch. Put probes there, and answers at the front."""
        for request in [each for each in self._side if each.status == RequestStatus.RUNNING]:
            if self._is_probe(request):
                self.running.remove(request)
                self.running.append(request)
            elif self._side[request].lane is Lane.TAKEOVER and not request.is_prefill_chunk:
                del self._side[request]
            elif not request.is_prefill_chunk:  # A prefill at the front would starve the decodes.
                self.running.remove(request)
                self.running.insert(0, request)
                request.arrival_time = 0  # Among equals, `priority` preempts the last to arrive.
                del self._side[request]

    def _make_room_for_answers(self) -> None:
        """Preempt for a continuation that found no blocks, as vLLM would have for its parent."""
        for answer in filter(self._inherited.__contains__, self._given_tokens):
            if self._side[answer].lane is Lane.TAKEOVER:
                # It is too young to preempt for. With no copy to make, its parent's blocks suffice.
                self._parents.release(self._inherited.pop(answer))
                continue
            victims = [each for each in self.running if self._may_preempt_for(answer, each)]
            if self.policy == SchedulingPolicy.PRIORITY:
                victims = [each for each in victims if each.priority >= answer.priority]
                victims.sort(key=lambda each: (each.priority, each.arrival_time))
            if not victims:
                continue
            if self._request_blocks_can_be_freed(victim := victims[-1]):
                self.running.remove(victim)
                self._preempt_request(victim, time.monotonic(), self.requires_kv_delivery)
            else:
                self._resting = victim

    def _refuse_stuck_probes(self, output: SchedulerOutput) -> None:
        probes = list(filter(self._is_probe, self._side))
        if not probes or any(each.request_id in output.num_scheduled_tokens for each in probes):
            self._probe_ran_at = self.current_step
        has_waited = self.current_step - self._probe_ran_at > _PATIENCE
        for probe in probes:
            waits = probe.status == RequestStatus.WAITING
            if probe.num_preemptions or (waits and (has_waited or probe in self._given_tokens)):
                self._refusals.setdefault(probe, NO_ROOM)
        if self._refusals:
            ids = [probe.request_id for probe in self._refusals]
            self.finish_requests(ids, RequestStatus.FINISHED_ABORTED)
