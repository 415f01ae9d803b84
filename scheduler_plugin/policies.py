"""Admission policies: the built-in ones, and those that installed packages register.

A policy is a function from a waiting request to its rank. The lowest rank is admitted first, and
equal ranks go by arrival. It is called when a request joins the queue, not at every step.
"""

import logging
import math
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, TypeGuard

from scheduler_plugin.hints import DEADLINE_MS_KEY, read_hints

if TYPE_CHECKING:
    from vllm.v1.request import Request

ENTRY_POINT_GROUP = "thinkserve.scheduler_policies"

Policy = Callable[["Request"], float]

logger = logging.getLogger(__name__)


def fcfs(request: "Request") -> float:
    return request.arrival_time


def priority(request: "Request") -> float:
    return request.priority


def deadline(request: "Request") -> float:
    """Earliest deadline first. Requests without one go last."""
    args = extra_args(request)
    if (hinted := read_hints(args).deadline) is not None:
        return hinted
    milliseconds = args.get(DEADLINE_MS_KEY)
    if milliseconds is None:
        return math.inf
    if not _is_number(milliseconds) or milliseconds < 0:
        logger.warning(
            "Request %s runs without a deadline: deadline_ms must be a number of 0 or more",
            request.request_id,
        )
        return math.inf
    return request.arrival_time + milliseconds / 1000


def extra_args(request: "Request") -> dict[str, Any]:
    params = request.sampling_params  # Pooling requests have none.
    return (params and params.extra_args) or {}


def installed_policies() -> dict[str, Policy]:
    """Every usable policy by name. One that does not load is logged and left out."""
    policies: dict[str, Policy] = {"fcfs": fcfs, "priority": priority, "deadline": deadline}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            if entry.name in policies:
                raise ValueError("another policy has that name")
            if not callable(policy := entry.load()):
                raise TypeError("it is not a function")
        except Exception:
            logger.exception("Leaving out scheduler policy %r (%s)", entry.name, entry.value)
        else:
            policies[entry.name] = _guarded(entry.name, policy)
    return policies


def _guarded(name: str, policy: Policy) -> Policy:
    """If `policy` fails on a request, rank it last: an exception here would kill the engine."""

    def rank(request: "Request") -> float:
        try:
            if not _is_number(value := policy(request)):
                raise TypeError(f"a rank must be a number, not {value!r}")
        except Exception:
            logger.exception("Policy %r failed on request %s", name, request.request_id)
            return math.inf
        return value

    return rank


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not math.isnan(value)
