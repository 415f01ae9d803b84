"""Runs a coroutine on a virtual clock, which jumps to the next timer whenever nothing can run."""

import asyncio
import selectors
import time
from unittest.mock import patch

_EPOCH = 1_800_000_000


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise RuntimeError("Every task waits, and no timer is set.")
        self.now += timeout
        return []


def run_on_virtual_clock(coroutine):
    """Meanwhile the clocks of `time` give the virtual time, in the whole process."""
    clock = _JumpingSelector()
    steady = dict.fromkeys(("monotonic", "perf_counter"), lambda: clock.now)
    with (
        patch.multiple(time, time=lambda: _EPOCH + clock.now, **steady),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner,
    ):
        return runner.run(coroutine)
