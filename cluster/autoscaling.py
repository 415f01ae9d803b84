"""A Serve autoscaling policy for deployments whose work arrives over links, unseen by Serve."""

import math
from typing import Any

POLICY = "cluster.autoscaling:replicas_for_demand"

_ONE_MORE_GROUP = 1.001
_BUSY_PREFILL_SHARE = 0.7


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
