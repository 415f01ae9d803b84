"""What the code that owns an engine tells the scheduler about one request.

Hints travel in `SamplingParams.extra_args`, which HTTP clients can also write, through
`vllm_xargs`. They are stored as `bytes`: vLLM's engine protocol carries that type and JSON cannot
express it, so no client can forge them.
"""

import json
import math
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from scheduler_plugin.shares import NO_TENANT, Account

HINTS_KEY = "scheduler_hints"
DEADLINE_MS_KEY = "deadline_ms"

NO_ROOM, NOT_CACHED = REFUSALS = "no_room", "not_cached"
"""The `stop_reason` of a probe that the scheduler aborts: clients' requests need the KV blocks,
or more than `max_prefill` tokens of its prompt are not cached. The second also marks a long prompt
that the scheduler hands back."""


class Lane(StrEnum):
    NORMAL = "normal"

    PROBE = "probe"
    """A short side request. It goes before the backlog and may take a probe slot."""

    CONTINUATION = "continuation"
    """Replaces another request, its parent. It goes before the backlog and takes over its slot."""

    TAKEOVER = "takeover"
    """A draft, or the thinking after one. It is admitted as a continuation is. But its request has
    only just begun, so no other is preempted for it, and it may be preempted like any other."""

    @property
    def replaces_parent(self) -> bool:
        return self in (Lane.CONTINUATION, Lane.TAKEOVER)


class Hints(NamedTuple):
    lane: Lane = Lane.NORMAL
    deadline: float | None = None
    parent: str | None = None
    max_prefill: int | None = None
    account: Account = NO_TENANT
    weight: float = 1


def with_hints(
    extra_args: Mapping[str, Any] | None,
    *,
    lane: Lane = Lane.NORMAL,
    deadline: float | None = None,
    parent: str | None = None,
    max_prefill: int | None = None,
    account: Account = NO_TENANT,
    weight: float = 1,
) -> dict[str, Any]:
    """A copy of `extra_args` that carries these hints in place of any earlier ones.

    `deadline` is in seconds since the epoch. `parent` is the id under which the engine core knows
    the request that a probe or a continuation branches off. Adding a continuation ends its
    parent. A probe is refused if it would compute more than `max_prefill` prompt tokens, and an
    ordinary request is handed back. Accounts share the engine in proportion to their `weight`.
    """
    if not 0 < weight < math.inf:
        raise ValueError(f"weight must be a finite number above 0, not {weight}")
    if deadline is not None and not math.isfinite(deadline):
        raise ValueError(f"deadline must be a finite time in seconds, not {deadline}")
    hints = Hints(Lane(lane), deadline, parent, max_prefill, account, weight)
    return {**(extra_args or {}), HINTS_KEY: json.dumps(hints).encode()}


def read_hints(extra_args: Mapping[str, Any] | None) -> Hints:
    """The hints that `with_hints` stored. Whatever a client put under their key is ignored."""
    stored = (extra_args or {}).get(HINTS_KEY)
    if not isinstance(stored, bytes):
        return Hints()
    hints = Hints(*json.loads(stored))
    return hints._replace(lane=Lane(hints.lane), account=Account(*hints.account))
