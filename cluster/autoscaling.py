"""A Serve autoscaling policy for deployments whose work arrives over links, unseen by Serve."""

import math
from typing import Any

POLICY = "cluster.autoscaling:replicas_for_demand"


def demand(requests: int, capacity: int) -> dict[str, float]:
    """A replica's report: how many replicas its requests would fill."""
    return {"demand": requests / capacity}


def replicas_for_demand(context: Any) -> tuple[int, dict[str, Any]]:
    """Serve applies the delays and the bounds, and rounds up to whole gangs."""
    reports = (context.aggregated_metrics or {}).get("demand")
    if not reports:
        return context.target_num_replicas, {}
    return max(1, math.ceil(sum(reports.values()))), {}
