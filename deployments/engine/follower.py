"""A replica that holds some of a rank's workers, for an engine core on another node.

It publishes no address, so nothing routes to it or counts it as a rank.
"""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any, NoReturn

from vllm.config import VllmConfig
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from deployments.engine.failed_start import naming_the_cause
from deployments.engine.rank_nodes import NodeLost, RankNodes
from deployments.patches.worker_stderr import stderr_file

logger = logging.getLogger("ray.serve")

_LEADER_REPORTS_WITHIN_S = 15


class WorkerDied(RuntimeError):
    pass


class Follower:
    def __init__(self, nodes: RankNodes) -> None:
        self._nodes = nodes
        self._loop = asyncio.get_running_loop()

    def start(self, config: VllmConfig) -> None:
        """Start the workers, and block until the leader is ready. Call this on another thread.

        Serve must not see a follower running before then: once any replica has run, it retries a
        failed first start for ever.
        """
        try:
            with naming_the_cause(stderr_file(), "The workers"):
                self._executor = _start_workers(config)
                ready = _first_of(self._nodes.until_leader_is_ready(), self._watch_workers())
                asyncio.run_coroutine_threadsafe(ready, self._loop).result()
        except RuntimeError:
            # The workers also fail when the leader does, and Serve reports only the first failure.
            time.sleep(_LEADER_REPORTS_WITHIN_S)
            raise

    async def until_rank_ends(self) -> Exception:
        """Wait until a worker of this node, or another node, is gone. Returns which it was."""
        try:
            await _first_of(self._nodes.watch(), self._watch_workers())
        except (NodeLost, WorkerDied) as cause:
            return cause
        raise AssertionError("Neither watch returns.")

    async def _watch_workers(self) -> NoReturn:
        """vLLM's own monitor first stops the other workers, and streams would wait for that."""
        processes = [worker.proc for worker in self._executor.workers]
        ended: asyncio.Queue[str] = asyncio.Queue()
        for process in processes:
            self._loop.add_reader(process.sentinel, ended.put_nowait, process.name)
        try:
            raise WorkerDied(f"The process {await ended.get()} died.")
        finally:
            for process in processes:
                self._loop.remove_reader(process.sentinel)


def _start_workers(config: VllmConfig) -> MultiprocExecutor:
    try:
        return MultiprocExecutor(config, monitor_workers=False)
    except Exception as error:  # vLLM raises no finer class, and logs the worker's own error.
        raise WorkerDied(str(error)) from error


async def _first_of(*waits: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(wait) for wait in waits]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await asyncio.gather(*pending, return_exceptions=True)
    await asyncio.gather(*done)
