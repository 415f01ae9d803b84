"""How the process that runs the application ends: on a signal, or on a wrong setting.

`serve.shutdown` kills the proxy at once and waits only 30 s for the replicas. So a signal first
drains the Gateways, while the rest of the application runs as before, and only then reaches the
main thread as the `KeyboardInterrupt` on which it shuts Serve down.
"""

import asyncio
import atexit
import logging
import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any

import psutil
import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException

from cluster.config import GATEWAY
from cluster.replica import WrongSetting

logger = logging.getLogger("ray.serve")

_HOOK_VARIABLE = "RAY_RUNTIME_ENV_HOOK"
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_POLL_S = 0.25
_START_POLL_S = 1
_REPLY_TIMEOUT_S = 2
_PROXY_FLUSH_S = 1
"""Time for the last chunks to pass from the Gateways through the proxy."""


class Driver:
    def __init__(self) -> None:
        self.failure = ""
        """The wrong setting that ended the start, if one did."""
        self._is_draining = False
        self._must_cut = False
        self._is_stopping = False
        self._started: list[psutil.Process] = []

    def handle_signals(self) -> None:
        """Call this after `ray.init`, which installs a handler of its own."""
        for number in _SIGNALS:
            signal.signal(number, self._on_signal)
        atexit.register(self._end_what_is_left)

    def watch_start(self) -> None:
        """Serve tries a failed constructor again, whatever the cause. Stop if that cannot help."""
        threading.Thread(target=self._watch_start, daemon=True).start()

    def _on_signal(self, *_: object) -> None:
        if self._is_stopping or self._must_cut:
            self._is_stopping = True
            raise KeyboardInterrupt
        if self._is_draining:
            self._must_cut = True
        else:
            self._is_draining = True
            threading.Thread(target=self._drain_and_stop, daemon=True).start()

    def _drain_and_stop(self) -> None:
        try:
            asyncio.run(self._drain())
        finally:
            self._stop()

    async def _drain(self) -> None:
        configs = (gateways["deployment_config"] for gateways in _gateways().values())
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

    def _watch_start(self) -> None:
        while not self._is_draining:
            time.sleep(_START_POLL_S)
            for application in _applications().values():
                if application["status"] == "RUNNING":
                    return
                for deployment in application["deployments"].values():
                    _, found, why = deployment["message"].rpartition(f"{WrongSetting.__name__}: ")
                    if found:
                        self.failure = why.strip()
                        logger.error("thinkserve cannot start. %s", self.failure)
                        self._stop()
                        return

    def _stop(self) -> None:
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


def adopt_serve_run(watches_start: bool = True) -> None:
    """Give a `Driver` to the `serve run` that this process is, if it starts a Ray of its own."""

    def adopt() -> None:
        if ray._private.worker._global_node.is_head():
            driver = Driver()
            driver.handle_signals()
            if watches_start:
                driver.watch_start()

    ray._private.worker._post_init_hooks.append(adopt)
    if os.environ.get(_HOOK_VARIABLE, "").startswith(__name__):
        del os.environ[_HOOK_VARIABLE]  # Once is enough, and Ray's processes would inherit it.


def runtime_env_hook(runtime_env: Any) -> Any:
    """The way into a `serve run` of a config file, which runs the builder in another process."""
    adopt_serve_run(watches_start=False)  # The file's other applications may be sound.
    return runtime_env


def _applications() -> dict[str, Any]:
    """What Serve knows of each application. Empty before Serve starts, and after it stops."""
    with suppress(ray.exceptions.RayActorError):
        # Looking for a client would start a Ray if there were none.
        if ray.is_initialized() and (client := _get_global_client(False)):
            return client.get_serve_details()["applications"]
    return {}


def _gateways() -> dict[str, Any]:
    """The Gateway deployment of each application that has one."""
    deployments = {name: each["deployments"] for name, each in _applications().items()}
    return {name: each[GATEWAY] for name, each in deployments.items() if GATEWAY in each}


async def _drain_gateways(cut: bool) -> int:
    """Returns how many requests are open. A Gateway that cannot say counts as one."""
    still_open = 0
    for application, gateways in _gateways().items():
        states = [replica["state"] for replica in gateways["replicas"]]
        still_open += states.count("STOPPING")
        if set(states) - {"STARTING", "STOPPING"}:
            handle = serve.get_deployment_handle(GATEWAY, application, _check_exists=False)
            try:
                async with asyncio.timeout(_REPLY_TIMEOUT_S):
                    still_open += sum(await handle.broadcast("drain", cut).results_async())
            except (TimeoutError, ray.exceptions.RayError, RayServeException):
                still_open += 1
    return still_open
