"""What a request's vote is to be, and how its samples differ from the request."""

import hashlib
from dataclasses import dataclass, replace

from cluster.messages import LoopOptions
from deployments.adaptive.reading.task import Task
from deployments.adaptive.votes.rule import VoteRule

MOST_VOTES = 64


@dataclass(frozen=True, slots=True)
class VoteOptions:
    votes: int
    rule: VoteRule
    task: Task
    has_tools: bool = False
    is_asked_for: bool = True
    """False if `votes` is the default of the server or of the tenant."""


def seed_of_sample(seed: int, index: int) -> int:
    """A hash, since with `seed + index` two requests with close seeds would share samples."""
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:8]) >> 1


def early_exit_for_samples(options: LoopOptions | None) -> LoopOptions | None:
    """The request's options for early exit, with no draft and no audit.

    Drafts would make the samples all alike. An audit needs full runs that are drawn at random,
    but a vote aborts its longest samples.
    """
    if options is None or (options.audit and options.audit.is_shadow):
        return None
    if plan := options.audit:
        threshold = options.threshold if plan.threshold is None else plan.threshold
        options = replace(options, threshold=threshold, may_settle=plan.threshold is not None)
    return replace(options, audit=None, draft_threshold=None)
