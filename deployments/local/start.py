"""Follow a start by this process to its end: the ready message, or the cause of its failure."""

import atexit
import os
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

import ray
from ray.serve.exceptions import RayServeException

from cluster.config import GATEWAY
from deployments.gateway.ingress import Greeting
from deployments.local import placement
from deployments.local.applications import gateway_handle, names_a_cluster, our_applications
from deployments.local.model_starts import ModelStarts
from deployments.local.ready_message import dashboard_line, ready_message, url_of
from deployments.local.screen import Screen
from deployments.local.shutdown import Shutdown
from deployments.patches import ray_start
from deployments.replica import WrongSetting
from deployments.tracebacks import cause_in

_HOOK_VARIABLE = "RAY_RUNTIME_ENV_HOOK"
_POLL_S = 0.5
_LAST_LINES_S = 1.5
"""Time for the start's last lines to reach the log. Serve's own come from a poll each second."""
_GREETING_TIMEOUT_S = 30
_NO_GREETING = Greeting("", "The Gateways' log says how requests come in.", False, True)
_TAIL_LINES = 15


class Start:
    """Takes over this process's output and signals. Create it before `ray.init`."""

    def __init__(self, verbose: bool = False) -> None:
        self.failure = ""
        self._is_reported = False
        self._news: set[str] = set()
        self._screen = Screen()
        self._shutdown = Shutdown(self._screen)
        self._shutdown.handle_signals()
        if not verbose:
            self._screen.capture()
        placement.silence_serves_warnings()
        atexit.register(self._on_exit)

    def leave(self) -> None:
        """Give the output and the signals back. The caller reports the outcome itself."""
        self._shutdown.restore_signals()
        self._end_report()

    def follow(self, is_only_application: bool = True) -> None:
        """Watch Serve until the application is ready or has failed. Call this after `ray.init`."""
        self._shutdown.is_connected = True
        # `ray.init` has put its crash handler in front of ours, and that aborts 3 s after SIGTERM.
        self._shutdown.handle_signals()
        if ray_start.started_ray():
            threading.Thread(target=placement.watch, daemon=True).start()
        else:
            self._screen.release()  # On a cluster, the start may wait for nodes, and says so.
        threading.Thread(target=self._watch, args=[is_only_application], daemon=True).start()

    def follow_serve_run(self, is_only_application: bool = True) -> None:
        """Follow the `serve run` that this process is, if it starts a Ray of its own."""
        ray_start.after_ray_init(
            lambda: self.follow(is_only_application) if ray_start.started_ray() else self.leave()
        )
        if os.environ.get(_HOOK_VARIABLE, "").startswith(__name__):
            del os.environ[_HOOK_VARIABLE]  # Once is enough, and Ray's processes would inherit it.

    def _end_report(self) -> None:
        self._is_reported = True
        self._screen.release()

    def _watch(self, is_only_application: bool) -> None:
        while True:
            time.sleep(_POLL_S)
            applications = our_applications()
            if self._shutdown.has_begun:
                return None
            starts = {name: ModelStarts.of(each) for name, each in applications.items()}
            statuses = {_status_of(each, starts[name]) for name, each in applications.items()}
            if statuses == {"RUNNING"}:
                return self._greet(applications)
            for each in filter(None, starts.values()):
                self._tell_of_models(each)
            if failure := next((it.failure for it in starts.values() if it and it.failure), ""):
                self.failure = failure
                if is_only_application:
                    self._exit_with_failure()
                self._end_report()
                return self._screen.say(self._failure_message())
            plain = [each for name, each in applications.items() if not starts[name]]
            messages = [message for each in plain for message in _messages_of(each)]
            cause = next(filter(None, map(cause_in, messages)), self.failure)
            # Serve tries a failed constructor again, whatever the cause.
            is_hopeless = any(WrongSetting.__name__ in message for message in messages)
            if cause != self.failure and not is_hopeless and "DEPLOY_FAILED" not in statuses:
                self._screen.say(f"A replica failed to start, and is tried again. {cause}")
            self.failure = cause
            if is_only_application and is_hopeless:
                self._exit_with_failure()
            if not is_only_application and "DEPLOY_FAILED" in statuses:
                self._end_report()
                return self._screen.say(self._failure_message())

    def _tell_of_models(self, starts: ModelStarts) -> None:
        """One model may be served, or have failed, long before the last has loaded."""
        news = [f"A replica failed to start. {starts.shared.cause}"] if starts.shared.cause else []
        for name, start in starts.models.items():
            if start.state == "failed":
                news.append(f"{name} failed to start. {start.cause}")
            elif start.state == "ready":
                news.append(f"{name} has started.")
            elif start.cause:
                news.append(f"A replica of {name} failed, and is tried again. {start.cause}")
        for line in (line for line in news if line not in self._news and not starts.failure):
            self._news.add(line)
            self._screen.say(line)

    def _greet(self, applications: dict[str, Any]) -> None:
        address, greetings = ray_start.serve_details()["http_options"], []
        for name, application in applications.items():
            if GATEWAY in application["deployments"]:
                url = url_of(address["host"], address["port"], application["route_prefix"] or "")
                starts = ModelStarts.of(application)
                greeting = _greeting_of(name, starts.named("ready") if starts else [])
                greetings.append((greeting, url, starts))
        if self._screen.log_path:
            time.sleep(_LAST_LINES_S)
            ray_start.flush_repeated_logs()
        if self._shutdown.has_begun:
            return
        self._end_report()
        dashboard = dashboard_line(ray_start.dashboard_address(), ray_start.needs_token())
        for greeting, url, starts in greetings:
            self._screen.say(ready_message(greeting, url, dashboard, self._screen.seconds, starts))
            if starts and starts.named("failed") and self._screen.log_path:
                self._screen.say(f"The details of what failed are in {self._screen.log_path}\n")

    def _on_exit(self) -> None:
        """The main thread has ended. If that cut the start short, say why."""
        self._shutdown.wait()
        self._screen.release()
        if not (self._is_reported or self._screen.log.is_ready):
            self.failure = self.failure or self._screen.log.last_error
            if self.failure:
                self._exit_with_failure()  # `serve run` would exit with 0.
            if path := self._screen.log_path:
                tail = path.read_text(errors="replace").splitlines()[-_TAIL_LINES:]
                self._screen.say("\n".join([f"\nThe end of {path}:", *tail]))
        if ray_start.started_ray():
            self._shutdown.stop_ray()

    def _exit_with_failure(self) -> NoReturn:
        if self._shutdown.is_connected and not ray_start.started_ray():
            self._shutdown.delete_applications()  # A cluster would go on retrying it.
        self._shutdown.exit(1, self._failure_message())

    def _failure_message(self) -> str:
        path = self._screen.log_path
        details = f"\nThe details are in {path}\n" if path else ""
        return f"{details}thinkserve cannot start. {self.failure}"


def runtime_env_hook(runtime_env: Any) -> Any:
    """Follow the `serve run` of a config file, whose builder runs in another process.

    `ray.init` calls this, because `loopback` names it in `RAY_RUNTIME_ENV_HOOK`.
    """
    if not names_a_cluster():
        Start().follow_serve_run(is_only_application=False)
    return runtime_env


def _status_of(application: dict[str, Any], starts: ModelStarts | None) -> str:
    """Serve's status of an application, but that one model's failure does not count."""
    if starts is None:
        return application["status"]
    return "RUNNING" if starts.is_over and not starts.failure else "DEPLOYING"


def _greeting_of(application: str, started: list[str]) -> Greeting:
    with suppress(TimeoutError, ray.exceptions.RayError, RayServeException):
        reply = gateway_handle(application).greeting.remote(started)
        return reply.result(timeout_s=_GREETING_TIMEOUT_S * max(1, len(started)))
    return _NO_GREETING


def _messages_of(application: dict[str, Any]) -> list[str]:
    deployments = application["deployments"].values()
    return [*(deployment["message"] for deployment in deployments), application["message"]]
