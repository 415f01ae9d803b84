"""What routing must know of the KV cache, beside the usage that vLLM reports with each step."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from vllm.v1.request import Request, RequestStatus

from scheduler_plugin.queues import LanedQueue, account_of


def background_usage(manager: Any, running: Iterable[Request]) -> float:
    """The share of the cache that background requests would free by giving way."""
    blocks = sum(
        # Shared blocks, and those that have left a sliding window, come first in a table.
        len(table) - bisect_left(table, True, key=lambda b: b.ref_cnt == 1 and not b.is_null)
        for request in running
        if account_of(request).is_background
        for table in manager.get_blocks(request.request_id).blocks
    )
    return blocks and min(manager.usage, blocks / (manager.block_pool.num_gpu_blocks - 1))


def preempted_tokens(queues: Iterable[LanedQueue]) -> int:
    """What the ordinary requests that were preempted, and head their queues, need to go on."""
    return sum(
        request.num_tokens
        for queue in queues
        for account, backlog in queue.backlogs().items()
        # A policy's queue sorts itself to be walked, so look at its head first.
        if not account.is_background and _is_preempted(backlog.peek_request())
        for request in takewhile(_is_preempted, backlog)
    )


def _is_preempted(request: Request) -> bool:
    return request.status == RequestStatus.PREEMPTED
