"""How `thinkserve check` turns its measurements into findings and a verdict."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Self

from thinkserve.client.admin import AdminClient, takes_requests
from ubatch.steps import Unsplit


class Status(StrEnum):
    PASS = "pass"
    SKIP = "skip"
    INCONCLUSIVE = "inconclusive"
    FAIL = "fail"


class Finding(NamedTuple):
    status: Status
    detail: str


@dataclass(frozen=True)
class Steps:
    """Step counters, summed over ranks. Subtract two readings to get the steps between them.

    Prefill ranks are left out, as the check's prompts are too short to reach them.
    """

    by_group: Counter[tuple[str, int]]
    """By group and microbatch count."""
    by_reason: Counter[str]
    """The steps that did not split, by the reason."""

    @classmethod
    def read(cls, admin: AdminClient) -> Self:
        steps = cls(Counter(), Counter())
        for labels, value in admin.metric("thinkserve_ubatch_steps_total"):
            if takes_requests(labels):
                steps.by_group[labels["group"], int(labels["ubatches"])] += int(value)
        for labels, value in admin.metric("thinkserve_ubatch_unsplit_steps_total"):
            if takes_requests(labels):
                steps.by_reason[labels["reason"]] += int(value)
        return steps

    def __sub__(self, earlier: "Steps") -> "Steps":
        return Steps(self.by_group - earlier.by_group, self.by_reason - earlier.by_reason)

    @property
    def counts(self) -> Counter[int]:
        counts: Counter[int] = Counter()
        for (_, microbatches), steps in self.by_group.items():
            counts[microbatches] += steps
        return counts

    @property
    def split(self) -> int:
        return self.counts.total() - self.counts[1]


def verdict(findings: Iterable[Finding]) -> Status:
    statuses = {finding.status for finding in findings}
    return next((s for s in (Status.FAIL, Status.INCONCLUSIVE) if s in statuses), Status.PASS)


def ranks(up: list[tuple[dict[str, str], float]]) -> Finding:
    if silent := [f"rank {at['rank']} of group {at['group']}" for at, is_up in up if not is_up]:
        return Finding(Status.FAIL, f"No answer from {', '.join(silent)}.")
    answer = f"{len(up)} of {len(up)} ranks answer"
    if {at.get("role") for at, _ in up} == {"decode"}:
        return Finding(Status.FAIL, f"{answer}, but no prefill group is up.")
    return Finding(Status.PASS, f"{answer}.")


def splitting(alone: Steps, together: Steps) -> Finding:
    """Check that steps split for the requests sent together, and not for those sent alone."""
    if not together.by_group:
        return Finding(Status.INCONCLUSIVE, "The workers do not report how their steps split.")
    if not together.split and {*alone.by_reason, *together.by_reason} == {Unsplit.DISABLED}:
        return Finding(Status.SKIP, "Off in this deployment, so the logprobs test only batching.")

    groups = {group for group, _ in together.by_group}
    if unsplit := groups - {group for group, count in together.by_group if count > 1}:
        reasons = ", ".join(f"{n} {reason}" for reason, n in together.by_reason.most_common())
        return Finding(
            Status.INCONCLUSIVE,
            f"No step split in group {', '.join(sorted(unsplit))} ({reasons}). "
            "Raise --requests-per-rank or max_num_seqs, or lower the dbo thresholds.",
        )
    seen = (
        f"Together, {together.split} of {together.counts.total()} steps split "
        f"into {max(together.counts)} microbatches. "
        f"Alone, {alone.split} of {alone.counts.total()} did."
    )
    if alone.split > alone.counts[1]:
        return Finding(Status.INCONCLUSIVE, f"{seen} Try again with no other traffic.")
    return Finding(Status.PASS, seen)


def logprobs(means: Mapping[str, float], dtype: str, tolerance: float) -> Finding:
    return Finding(
        Status.PASS if max(means.values()) <= tolerance else Status.FAIL,
        f"Alone and together differ by {means['worst_prompt']:.2g} nats on the worst prompt and "
        f"{means['generated']:.2g} on generated tokens. The limit is {tolerance:g} ({dtype}).",
    )
