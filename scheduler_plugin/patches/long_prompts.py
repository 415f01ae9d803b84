"""Hand long prompts back to the engine's owner, who has a prefill group compute them.

A prompt waits in the queue as usual, and leaves only when the rank will soon have room for it.
Otherwise a full rank's whole queue would hold KV blocks on the prefill groups. It comes back under
the same id, and goes to the front, unless the policy ranks others before it.
"""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.request import Request, RequestStatus

from scheduler_plugin.hints import NOT_CACHED, Lane
from scheduler_plugin.patches.sharing import Sharing
from scheduler_plugin.queues import account_of, move_to_the_front
from scheduler_plugin.shares import Account


class LongPrompts(Sharing):
    def start_long_prompts(self) -> None:
        self._limited: set[Request] = set()
        """The waiting requests that may compute only `max_prefill` tokens here."""
        self._found_cached: set[Request] = set()
        """Those of them that may be admitted in this step."""
        self._away: dict[str, tuple[Account, int]] = {}
        """The uncached tokens of each request that was handed back and has yet to return."""
        self._farewells: list[tuple[int, EngineCoreOutput]] = []

    def note_arrival(self, request: Request) -> None:
        """Call this between `join` and `add_request`."""
        request.is_back = self._away.pop(request.request_id, None) is not None
        if request.hints.lane is Lane.NORMAL and request.hints.max_prefill is not None:
            self._limited.add(request)

    def hand_back_long_prompts(self, free_slots: int) -> None:
        """Call this before `share_out`, which would displace others for a prompt that leaves."""
        if not self._limited:
            return
        self._limited -= set(filter(_has_run, self._found_cached))
        self._found_cached.clear()
        accounts = set(map(account_of, self._limited))
        for queue in self._laned_queues:
            for account in accounts & queue.backlogs().keys():
                self._hand_back_from(backlog := queue.backlogs()[account], account, free_slots)
                if backlog and self._must_leave_first(backlog.peek_request()):
                    self._let_one_that_is_back_pass(backlog)

    def is_held_back(self, request: Request) -> bool:
        return self._must_leave_first(request) or super().is_held_back(request)

    def count_held_for_transfer(self) -> int:
        return sum(self.requests[each].is_finished() for each in self._kv_transfer_req_ids)

    def release_prefill(self, request_id: str) -> None:
        """On a prefill rank, free the blocks of a prompt that no other rank is going to read."""
        self.finish_requests(request_id, RequestStatus.FINISHED_ABORTED)
        if request_id in self.requests:
            # The workers keep the lease, and will report its end. So it is made to end now.
            self.connector.connector_scheduler._reqs_need_send[request_id] = 0

    def finish_requests(
        self, request_ids: str | Iterable[str] | None, finished_status: RequestStatus
    ) -> Any:
        """A request that is away is aborted under its id, like any other."""
        if self._away:
            ids = [request_ids] if isinstance(request_ids, str) else request_ids
            for request_id in list(self._away if ids is None else ids):
                self._away.pop(request_id, None)
        return super().finish_requests(request_ids, finished_status)

    def update_from_output(self, *args: Any) -> dict[int, EngineCoreOutputs]:
        outputs = super().update_from_output(*args)
        while self._farewells:
            client, farewell = self._farewells.pop(0)
            outputs.setdefault(client, EngineCoreOutputs()).outputs.append(farewell)
        return outputs

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._limited.discard(request)
        self._found_cached.discard(request)
        return super()._free_request(request, *args, **kwargs)

    def _get_local_prefix_cache_hit(self, request: Request, *args: Any) -> Any:
        """Leave a block to read if a hybrid model has all of a prompt cached but its state.

        NIXL reads the state only along with a block, so vLLM would compute the whole prompt again.
        """
        _, cached, _, lacks_state = hit = super()._get_local_prefix_cache_hit(request, *args)
        transfer = request.kv_transfer_params or {}
        prefilled = transfer.get("remote_num_tokens") or 0
        if lacks_state and transfer.get("do_remote_prefill") and 0 < prefilled <= cached:
            return super()._get_local_prefix_cache_hit(request, prefilled - 1)
        return hit

    def _must_leave_first(self, request: Request) -> bool:
        return request in self._limited and request not in self._found_cached

    def _let_one_that_is_back_pass(self, backlog: RequestQueue) -> None:
        """The head waits for the room of those that are away, and they may wait for this one."""
        for request in backlog:
            if request.is_back and not (request.num_output_tokens or request in self._limited):
                move_to_the_front(request, backlog)
                return

    def _hand_back_from(self, backlog: RequestQueue, account: Account, free_slots: int) -> None:
        """Look as far into the backlog as there is room.

        With no room, its head still leaves if the account has none away. Background work must not,
        as it might then hold a prefill rank's blocks for hours.
        """
        away = [tokens for owner, tokens in self._away.values() if owner == account]
        slots, room = self._room_for(account, free_slots)
        head_may_leave = not (away or (account.is_background and (self.running or slots <= 0)))
        slots, room = slots - len(away), room - sum(away)
        for place, request in enumerate(list(islice(backlog, max(1, slots)))):
            is_limited = request in self._limited
            cached = self.kv_cache_manager.get_computed_blocks(request)[1] if is_limited else 0
            room -= (uncached := request.num_tokens - cached)
            if is_limited and uncached <= request.hints.max_prefill:
                self._found_cached.add(request)
            elif is_limited and ((place < slots and room >= 0) or (head_may_leave and not place)):
                self._hand_back(request, cached)
            if room < 0:
                return

    def _room_for(self, account: Account, free_slots: int) -> tuple[int, int]:
        """The slots and the KV tokens that an account could take now."""
        tokens = self.kv_cache_manager.block_pool.get_num_free_blocks() * self.block_size
        if not account.is_background:
            giving_way = [each for each in self.running if account_of(each).is_background]
            tokens += sum(each.num_computed_tokens for each in giving_way if each not in self._side)
            return free_slots + self.count_background(giving_way), tokens
        if any(not each.is_background for queue in self._laned_queues for each in queue.backlogs()):
            return 0, 0
        return min(free_slots, self._background_room()) - len(self.kv_holding_waiting), tokens

    def _hand_back(self, request: Request, cached: int) -> None:
        stats = PrefillStats()
        stats.set(request.num_prompt_tokens, cached, 0)
        farewell = EngineCoreOutput(
            request.request_id,
            [],
            finish_reason=FinishReason.ABORT,
            stop_reason=NOT_CACHED,
            events=request.take_events(),
            prefill_stats=stats,
        )
        self._farewells.append((request.client_index, farewell))
        self.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
        self._away[request.request_id] = account_of(request), stats.num_computed_tokens


def _has_run(request: Request) -> bool:
    return request.status == RequestStatus.RUNNING or request.num_preemptions > 0
