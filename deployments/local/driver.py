"""How the process that runs the application ends.

`serve.shutdown` kills the proxy at once and waits only 30 s for the replicas. So a signal first
drains the Gateways, while the rest of the application runs as before, and only then reaches the
main thread as the `KeyboardInterrupt` on which it shuts Serve down.
"""

import asyncio
import atexit
import logging
import signal
import threading
import time
from contextlib import suppress

import psutil
import ray
from ray.serve.exceptions import RayServeException

from deployments.local.applications import gateway_deployments, gateway_handle

logger = logging.getLogger("ray.serve")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL_S = 0.25
_REPLY_TIMEOUT_S = 2
_PROXY_FLUSH_S = 1
"""Time for the last chunks to pass from the Gateways through the proxy."""


class Driver:
    def __init__(self) -> None:
        self.was_signalled = False
        self._must_cut = False
        self._is_stopping = False
        self._started: list[psutil.Process] = []

    def handle_signals(self) -> None:
        """Call this after `ray.init`, which installs a handler of its own."""
        for number in _SIGNALS:
            signal.signal(number, self._on_signal)
        atexit.register(self._end_what_is_left)

    def _on_signal(self, *_: object) -> None:
        if self._is_stopping or self._must_cut:
            self._is_stopping = True
            raise KeyboardInterrupt
        if self.was_signalled:
            self._must_cut = True
        else:
            self.was_signalled = True
            threading.Thread(target=self._drain_and_stop, daemon=True).start()

    def _drain_and_stop(self) -> None:
        try:
            asyncio.run(self._drain())
        finally:
            self.stop()

    async def _drain(self) -> None:
        configs = (gateways["deployment_config"] for gateways in gateway_deployments().values())
        timeout_s = max((config["graceful_shutdown_timeout_s"] for config in configs), default=0)
        deadline = time.monotonic() + timeout_s
        if not (still_open := await _drain_gateways(cut=False)):
            return
        logger.info(
            "Shutting down. Waiting up to %g s for %d open request(s). Ctrl-C again ends them.",
            *(timeout_s, still_open),
        )
        while still_open and not self._must_cut and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
            still_open = await _drain_gateways(cut=False)
        if still_open:
            logger.warning("Ending %d open request(s) with an error.", still_open)
            await _drain_gateways(cut=True)
        await asyncio.sleep(_PROXY_FLUSH_S)

    def stop(self) -> None:
        """Have the main thread shut Serve down, with no drain."""
        # Serve's shutdown may orphan processes, and then they can no longer be found.
        self._started = psutil.Process().children(recursive=True)
        if not self._is_stopping:
            self._is_stopping = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _end_what_is_left(self) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        started = {*self._started, *psutil.Process().children(recursive=True)}
        ray.shutdown()
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()


async def _drain_gateways(cut: bool) -> int:
    """Returns how many requests are open. A Gateway that cannot say counts as one."""
    still_open = 0
    for application, gateways in gateway_deployments().items():
        states = [replica["state"] for replica in gateways["replicas"]]
        still_open += states.count("STOPPING")
        if set(states) - {"STARTING", "STOPPING"}:
            handle = gateway_handle(application)
            try:
                async with asyncio.timeout(_REPLY_TIMEOUT_S):
                    still_open += sum(await handle.broadcast("drain", cut).results_async())
            except (TimeoutError, ray.exceptions.RayError, RayServeException):
                still_open += 1
    return still_open
