"""Put the deltas of many streams back into the engine steps that made them.

vLLM's front end does some of its work once a step. A Gateway that has fallen behind gets several
steps of one stream and then those of the next, so taking them as they come would slow it further.
"""

import asyncio
import itertools
from typing import NamedTuple

from vllm.v1.engine import EngineCoreOutput

from cluster.mailbox import Mailbox
from cluster.stream import Delta


class Step(NamedTuple):
    place: int
    """Steps are taken in the order of their places."""
    engine: str
    timestamp: float
    outputs: list[EngineCoreOutput]


class StepQueue:
    def __init__(self) -> None:
        self._steps: Mailbox[Step] = Mailbox()
        self._open: dict[tuple[str, float], Step] = {}
        self._places = itertools.count()

    def put(self, delta: Delta, after: int) -> int:
        """Returns the delta's place. Pass it as `after` with the next, to keep a stream's order."""
        key = delta.engine, delta.timestamp
        step = self._open.get(key)
        if step is None or step.place < after:
            step = self._open[key] = Step(next(self._places), *key, [])
            self._steps.put(step)
        step.outputs.append(delta.output)
        return step.place

    async def get(self) -> Step:
        is_new = self._steps.is_empty
        step = await self._steps.get()
        if is_new:
            await asyncio.sleep(0)  # The step's deltas that took no shortcut are one turn behind.
        if self._open.get(key := (step.engine, step.timestamp)) is step:
            del self._open[key]
        return step
