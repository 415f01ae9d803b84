"""How long the latest steps took, and what was in them."""

import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

_MOST_STEPS = 2048
_MOST_STAGES = 16


class Step(NamedTuple):
    ended_at: float
    """In seconds since the epoch."""
    seconds: float
    """How long its running requests had waited for their next token."""
    streams: int
    """The requests that decoded in it, which is how many waited that long."""
    tokens: int
    prompt_tokens: int = 0
    """How many of `tokens` were of clients' prompts. A probe's do not count."""
    new_prompts: int = 0
    stages: int = 1
    """With pipeline stages, the running requests take turns over this many steps."""

    @property
    def batch(self) -> int:
        """Roughly how many requests were running."""
        return self.streams * self.stages


class StepLog:
    def __init__(self, tokens_per_decode: int) -> None:
        self._tokens_per_decode = tokens_per_decode
        self._steps: deque[Step] = deque(maxlen=_MOST_STEPS)
        self._latest: deque[tuple[float, Mapping[str, int]]] = deque(maxlen=_MOST_STAGES)

    def add(self, sizes: Mapping[str, int], new_is_clients: Mapping[str, bool]) -> None:
        """Call this as a step ends, with its tokens by request, and its newly admitted requests."""
        if not sizes:
            return
        now, per_decode = time.time(), self._tokens_per_decode
        oldest = next(iter(sizes))
        earlier = ((n, at) for n, (at, ids) in enumerate(self._latest, start=1) if oldest in ids)
        stages, began_at = next(earlier, (1, now))
        self._latest.appendleft((now, sizes))
        prefills = {id_: size for id_, size in sizes.items() if size > per_decode}
        prompt_tokens = sum(n for id_, n in prefills.items() if new_is_clients.get(id_, True))
        streams = len(sizes) - len(prefills.keys() | new_is_clients.keys())
        counts = streams, sum(sizes.values()), prompt_tokens, sum(new_is_clients.values())
        self._steps.append(Step(now, now - began_at, *counts, stages))

    def take(self, max_age_s: float) -> list[Step]:
        """The recent steps that have not been taken before."""
        since = time.time() - max_age_s
        steps = [step for step in self._steps if step.ended_at > since]
        self._steps.clear()
        return steps
