"""From settings to a running start: check everything that can be checked, then bind the graph."""

import copy
import logging
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import serve
from ray.serve import Application

from deployments import collector
from deployments.gateway import admin_key, ingress
from deployments.local import failed_models, loopback, ray_tuning
from deployments.local.applications import names_a_cluster
from deployments.local.start import Start
from deployments.patches import ray_start, serve_run
from deployments.problems import Problems, SettingsError
from deployments.settings import Settings, model_names, models
from ubatch import pins

if TYPE_CHECKING:
    from deployments.settings.plan import Plan

logger = logging.getLogger("ray.serve")

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000


def build_or_exit(args: Mapping[str, Any]) -> Application:
    """`build`, but a refusal reaches a terminal with no traceback."""
    collector.collect_rarely()  # This process does little else than import vLLM.
    in_a_task = ray.is_initialized()
    is_serve_run = not in_a_task and _command()[:2] == ["serve", "run"]
    start = Start() if is_serve_run and not names_a_cluster() else None
    if start:
        start.follow_serve_run()
    if is_serve_run:
        serve_run.deploy_with(failed_models.run)
    try:
        return build(args, owns_serve=_is_plain_serve_run())
    except SettingsError as error:
        if in_a_task:
            raise
        if start:
            start.leave()
        raise SystemExit(f"thinkserve: {error}") from None


def build(args: Mapping[str, Any], owns_serve: bool = False) -> Application:
    """The Serve application. Bad settings raise `SettingsError` before any weights load.

    `owns_serve` means that the caller has no options of its own for starting Ray and Serve.
    """
    problems = Problems()
    plans = review(args, problems)
    problems.refuse()
    from deployments import graph
    from deployments.local import machine

    is_local = machine.is_local_start()
    key = admin_key.find_or_create() if is_local else admin_key.from_environment()
    for plan in plans:
        _announce(plan)
    if is_local and not ray.is_initialized():
        _start_serve(plans[0], owns_serve)
    return graph.bind(plans, key)


def review(
    args: Mapping[str, Any],
    problems: Problems,
    is_elsewhere: bool = False,
    on_gpus: bool = False,
    may_listen: bool = False,
) -> "list[Plan]":
    """Plan a start of each model, and add all that stands in the way to `problems`.

    `is_elsewhere` plans for other machines than this one. Of those, `on_gpus` says that they have
    GPUs, and `may_listen` that thinkserve would start Ray there, and so choose the address.
    Raises `SettingsError` if the problems leave nothing to plan with.
    """
    server = models.load_server(args, problems)
    settings = server.settings
    wrong_versions = list(filter(None, map(pins.mismatch, ("ray", "vllm"))))
    problems.add(*wrong_versions)
    # With nothing for vLLM to check, a mistyped setting need not wait for it to import.
    if wrong_versions or not (settings.model or settings.engine or server.models):
        problems.refuse()
    logger.info("Checking the settings.")
    from deployments.patches import offline_hub

    with offline_hub.undone_afterwards():  # This process may be the user's own program.
        if server.models:
            return _plans_of_models(server, problems, is_elsewhere, on_gpus, may_listen)
        if is_elsewhere:
            settings = _for_gpus(settings, problems) if on_gpus else settings
            return [_cluster_plan(settings, problems, may_listen)]
        return [_best_plan(settings, problems)]


def _plans_of_models(
    server: models.Server, problems: Problems, is_elsewhere: bool, on_gpus: bool, may_listen: bool
) -> "list[Plan]":
    from deployments.local import preflight
    from deployments.patches import offline_hub

    plans, memory, found = [], {}, {name: Problems() for name in server.models}
    for name, settings in server.models.items():
        own = found[name]
        own.engine_is_valid = problems.engine_is_valid
        try:
            # Left offline by one model, this would refuse the next, and not wait for the Hub.
            with offline_hub.undone_afterwards():
                if is_elsewhere:
                    settings = _for_gpus(settings, own) if on_gpus else settings
                    plan = _cluster_plan(settings, own, may_listen, name=name)
                else:
                    plan, memory[name] = _checked_plan(settings, own, False, name)
            plans.append(replace(plan, server_cluster=server.settings.cluster))
        except SettingsError as error:
            own.add(*error.problems)
    model_names.report(found, problems)
    problems.add(*model_names.collisions({plan.name: plan.args for plan in plans}))
    if len(plans) < len(found):
        problems.refuse()
    if needs := {name: size for name, size in memory.items() if size is not None}:
        problems.add(*preflight.problems_together(plans, needs))
    return plans


def _best_plan(settings: Settings, problems: Problems) -> "Plan":
    found_so_far = copy.deepcopy(problems)
    plan, _ = _checked_plan(settings, problems, may_use_deep_ep=True)
    we_chose_deep_ep = "all2all_backend" in plan.spec.options.keys() - settings.engine.keys()
    if we_chose_deep_ep and problems.found != found_so_far.found:
        # A default must not be refused over a backend and microbatches that nobody asked for.
        plainer, _ = _checked_plan(settings, found_so_far, may_use_deep_ep=False)
        if found_so_far.found != problems.found and len(found_so_far.found) <= len(problems.found):
            plan, problems.found = plainer, found_so_far.found
    return plan


def _for_gpus(settings: Settings, problems: Problems) -> Settings:
    if settings.device == "cpu":
        raise SettingsError(*problems.found, "--nodes plans for GPUs, and device is cpu.")
    if not (settings.model or settings.engine.get("model")):
        raise SettingsError(*problems.found, "Name the model to plan for --nodes.")
    return settings.model_copy(update={"device": "gpu"})


def _checked_plan(
    settings: Settings, problems: Problems, may_use_deep_ep: bool, name: str = ""
) -> "tuple[Plan, float | None]":
    """The plan, and the bytes of this machine's memory that it takes. None on a cluster."""
    from deployments.local import machine, preflight
    from deployments.settings import prefill_names, wide_ranks
    from deployments.settings.plan import draft_plan

    if not machine.is_local_start():
        plan = _cluster_plan(settings, problems, may_use_deep_ep=may_use_deep_ep, name=name)
        for each in plan.roles:
            with prefill_names.problems_of(each.spec.role, problems) as found:
                found.add(*wide_ranks.too_wide_for_a_node(each.spec))
        return plan, None
    starts_ray = not ray.is_initialized()
    if starts_ray:
        loopback.stay_on_this_machine()
        ray_start.reread_loopback_variable()
    plan = draft_plan(settings, True, problems, may_use_deep_ep, name)
    if starts_ray:
        with problems.collecting():
            preflight.check_port(*address_of(plan))
    else:
        _refuse_an_address(plan, problems)
    return plan, preflight.review_local_start(plan.awake, problems)


def _cluster_plan(
    settings: Settings,
    problems: Problems,
    may_listen: bool = False,
    may_use_deep_ep: bool = True,
    name: str = "",
) -> "Plan":
    from deployments.engine import boot
    from deployments.settings.plan import draft_plan

    plan = draft_plan(settings, False, problems, may_use_deep_ep, name)
    if not may_listen:
        _refuse_an_address(plan, problems)
    problems.add(*boot.foreseen_problems(settings.scheduler, plan.args))
    return plan


def _refuse_an_address(plan: "Plan", problems: Problems) -> None:
    if address_of(plan) != (DEFAULT_HOST, DEFAULT_PORT):
        problems.add(
            "engine.host and engine.port apply only when thinkserve starts Ray. "
            "Set `http_options` in the Serve config."
        )


def address_of(plan: "Plan") -> tuple[str, int]:
    return plan.args.host or DEFAULT_HOST, plan.args.port


def _announce(plan: "Plan") -> None:
    sizes = (
        f"{spec.groups} group(s) of {spec.group_size} rank(s)"
        + ("" if spec.role == "both" else f" to {spec.role}")
        for spec in (each.spec for each in plan.awake.roles)
    )
    model, device = plan.args.model, plan.spec.device.upper()
    what = model if plan.name in ("", model) else f"{plan.name} ({model})"
    when = ", once a request asks for it" if plan.sleeps else ""
    logger.info("Starting %s on %s: %s%s.", what, device, ", and ".join(sizes), when)
    if plan.settings.adaptive_compute.enabled:
        for warning in filter(None, [plan.thinking.why_off, plan.thinking.note]):
            logger.warning(f"{plan.name}: {warning}" if plan.name else warning)


def _start_serve(plan: "Plan", owns_serve: bool) -> None:
    """Start Ray and Serve, unless the caller's own start of them will do."""
    from deployments.local import direct

    ray_tuning.apply()
    host, port = address_of(plan)
    if not (why_proxy := direct.why_proxy(plan.settings.gateway.ingress, owns_serve, sys.argv)):
        direct.start_serve(host, port)
        return
    ingress.announce_proxy(why_proxy)
    if (host, port) != (DEFAULT_HOST, DEFAULT_PORT):
        # `serve run` has no flags for these, but it uses a Serve that is already running.
        ray.init(namespace="serve")
        serve.start(http_options={"host": host, "port": port})


def _is_plain_serve_run() -> bool:
    """Flags of `serve run`, such as a route prefix, need Serve to be started in its usual way."""
    has_flags = any(word.startswith("-") for word in sys.argv)
    return _command() == ["serve", "run", "deployments:app"] and not has_flags


def _command() -> list[str]:
    return [Path(word).name for word in sys.argv[:3]]
