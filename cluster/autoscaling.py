"""A Serve autoscaling policy for deployments whose work arrives over links, unseen by Serve."""

import math
from typing import Any

POLICY = "cluster.autoscaling:replicas_for_demand"
SLEEPING_POLICY = "cluster.autoscaling:replicas_or_none"

_ONE_MORE_GROUP = 1.001
_BUSY_PREFILL_SHARE = 0.7
_UNWANTED_START_S = 5
"""How long a start goes on that no Gateway needs. That lets each of them see if it has failed."""


def report(demand: float) -> dict[str, float]:
    """What a replica tells Serve. `demand` is how many replicas its work would fill."""
    return {"demand": demand}


def rank_demand(
    running: int,
    waiting: int,
    *,
    max_num_seqs: int,
    kv_cache_usage: float,
    queue_depth: int,
    is_thinking_less: bool = False,
) -> float:
    """Above 1 when more than `queue_depth` requests wait, or would if they thought in full."""
    # A rank with a queue is full. Its KV cache may keep it far below `max_num_seqs`.
    capacity = running if waiting else max_num_seqs
    hidden = _ONE_MORE_GROUP if is_thinking_less else 0
    return max((running + waiting) / (capacity + queue_depth), kv_cache_usage, hidden)


def prefill_demand(is_busy: bool) -> float:
    """Serve averages this over time. A prefill rank has no long queue to go by, as the prompts
    that would wait are computed where they decode."""
    return is_busy / _BUSY_PREFILL_SHARE


def replicas_for_demand(context: Any) -> tuple[int, dict[str, Any]]:
    """Serve applies the delays and the bounds, and rounds up to whole gangs."""
    reports = (context.aggregated_metrics or {}).get("demand")
    if not reports:
        return context.target_num_replicas, {}
    return max(1, math.ceil(sum(reports.values()))), {}


def replicas_or_none(context: Any) -> tuple[int, dict[str, Any]]:
    """For a model that may sleep. Gateways report that they need it as queued requests.

    Serve starts the first group by itself, with no delay. The wait before the last one stops is
    counted here, from the last request, so it does not follow the waits for the other groups.
    """
    target, running = context.target_num_replicas, context.current_num_replicas
    now = context.current_time
    needed_at = context.policy_state.get("needed_at", now)
    # Serve does not call this during a start that is needed, so the state may be from before it.
    if context.total_queued_requests or needed_at < (context.last_scale_up_time or 0):
        needed_at = now
    state = {"needed_at": needed_at}
    patience_s = context.config.downscale_delay_s if running else _UNWANTED_START_S
    if not target or now - needed_at > patience_s:
        # Serve goes to zero only from one. There, it forgets that earlier starts have failed.
        return int(target > 1), state
    wanted, _ = replicas_for_demand(context)
    # Serve presents the last gang as one replica. Work that fills it must not count as growth.
    return (1 if target == 1 and wanted <= running else wanted), state
