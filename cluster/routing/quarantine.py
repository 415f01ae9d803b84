"""Limit the damage that a request can do if it kills the engine that runs it.

Any request that was on a group when it died may be the cause. All of them move to one group, the
refuge, so that together they can kill only one more. Those that had no token yet when a core
crashed are the likeliest cause, so they go on trial: a rank runs one at a time until its first
token. A crash during a trial is blamed on that request alone.
"""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass

from cluster.stream import GenerationFailed

DO_NOT_RETRY = (
    "Two engines died while they ran this request, so it may be the cause. Do not retry it."
)


@dataclass(frozen=True)
class Death:
    """What a pool knows of a group's death."""

    group: str
    survivors: frozenset[str]
    """The other groups that were serving."""
    core_crashed: bool = False
    """False if the actor or its node was lost, which a request rarely causes."""
    on_trial: frozenset[str] = frozenset()


class Quarantine:
    """Where one request may run, given the deaths that it was present at."""

    def __init__(self) -> None:
        self.on_trial = False
        self._deaths = 0
        self._last: Death | None = None

    def record(self, death: Death, request_id: str, has_run: bool) -> None:
        """Raises `GenerationFailed` if the request must not run again."""
        if not death.on_trial:
            self._deaths += 1
        if self._deaths == 2 or request_id in death.on_trial:
            raise GenerationFailed(DO_NOT_RETRY, "fatal")
        self.on_trial = not has_run and (self.on_trial or death.core_crashed)
        self._last = death

    def allowed(self, groups: Collection[str]) -> Collection[str]:
        """Those of the serving `groups` that the request may use. With none, it must wait."""
        if (death := self._last) is None:
            return groups
        survivors = death.survivors.intersection(groups)
        replacements = set(groups) - survivors
        if self.on_trial and len(survivors) == 1:
            survivors = frozenset()  # The last group is not put at risk.
        if choices := survivors or replacements:
            return [refuge(death.group, choices)]
        return []


def refuge(dead: str, groups: Collection[str]) -> str:
    """The same in every process, with no need to agree."""
    return min(groups, key=lambda group: hashlib.sha256(f"{dead} {group}".encode()).digest())
