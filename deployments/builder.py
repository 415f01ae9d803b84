"""From settings to a running start: check everything that can be checked, then bind the graph."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from pydantic import ValidationError
from ray import serve
from ray.serve import Application
from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY

from deployments import admin_key, economies, loopback
from deployments.settings import SettingsError, load

logger = logging.getLogger("ray.serve")

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000


def build_or_exit(args: Mapping[str, Any]) -> Application:
    """`build`, but a refusal is one line on a terminal and not a traceback."""
    in_a_task = ray.is_initialized()
    try:
        return build(args, owns_serve=_is_plain_serve_run())
    except SettingsError as error:
        if in_a_task:
            raise
        raise SystemExit(f"thinkserve: {error}") from None


def build(args: Mapping[str, Any], owns_serve: bool = False) -> Application:
    """Raises `SettingsError` before any weights load.

    `owns_serve` says that the caller has no wishes of its own for Ray or Serve, if we start them.
    """
    settings = load(args)
    logger.info("Checking the settings.")
    # Only now, so that a mistyped setting is refused without waiting for vLLM to import.
    from deployments import direct, graph, machine, preflight
    from deployments.plan import make_plan

    is_local = machine.is_local_start()
    starts_ray = is_local and not ray.is_initialized()
    if starts_ray:
        loopback.stay_on_this_machine()
        economies.apply()
    try:
        plan = make_plan(settings, is_local)
        host, port = plan.args.host or DEFAULT_HOST, plan.args.port
        if starts_ray:
            preflight.check_port(host, port)
        elif (host, port) != (DEFAULT_HOST, DEFAULT_PORT):
            raise SettingsError(
                "engine.host and engine.port apply only when thinkserve starts Ray. "
                "Set `http_options` in the Serve config."
            )
        if is_local:
            preflight.check_local_start(plan)
    except ValidationError as error:  # vLLM's configs are pydantic's.
        raise SettingsError(_first_problem(error)) from None
    except (ValueError, NotImplementedError) as error:
        raise SettingsError(str(error)) from None

    key = admin_key.find_or_create() if is_local else admin_key.from_environment()
    spec = plan.spec
    logger.info(
        "Starting %s on %s: %d group(s) of %d rank(s).",
        *(plan.args.model, spec.device.upper(), spec.groups, spec.group_size),
    )
    wants_proxy = settings.gateway.ingress == "proxy" or RAY_SERVE_ENABLE_HA_PROXY
    if starts_ray and owns_serve and not wants_proxy:
        direct.start_serve(host, port)
    elif starts_ray and (host, port) != (DEFAULT_HOST, DEFAULT_PORT):
        # `serve run` has no flags for these, but it uses a Serve that is already running.
        ray.init(namespace="serve")
        serve.start(http_options={"host": host, "port": port})
    return graph.bind(plan, key, is_local)


def _is_plain_serve_run() -> bool:
    """Its flags, such as a route prefix or a runtime environment, need Serve's usual start."""
    command = [Path(word).name for word in sys.argv[:3]]
    has_flags = any(word.startswith("-") for word in sys.argv)
    return command == ["serve", "run", "deployments:app"] and not has_flags


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    return f"engine.{problem['loc'][0]}: {message}" if problem["loc"] else message
