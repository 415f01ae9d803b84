"""`thinkserve serve --dry-run`: print the plan, for this machine or for `--nodes`."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from deployments.builder import review
from deployments.problems import Problems, SettingsError
from deployments.settings import serve_config
from deployments.settings.sizing.nodes import Nodes
from ubatch.gpu.deepep_limits import QUEUE_DEPTH_VARIABLE

if TYPE_CHECKING:
    from deployments.settings.plan import Plan
    from deployments.settings.sizing.review import Fits

_VARIABLES_THAT_CHECKS_READ = (QUEUE_DEPTH_VARIABLE, "VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL")


def run(settings: dict[str, Any], nodes: Nodes | None, chain_tokens: int | None) -> None:
    """Raises `SettingsError`, after it has printed the plan, if the start would be refused."""
    problems, notes = Problems(), []
    if config := take_serve_config(settings["engine"]):
        settings = config.under(settings, problems)
        for name in config.variables.keys() & _VARIABLES_THAT_CHECKS_READ:
            os.environ[name] = config.variables[name]
        if config.overrides_deployments:
            notes.append("The config's `deployments` overrides are not applied to this plan.")
        if nodes and settings.get("device", "auto") == "auto":
            notes.append("Set `device: gpu` in the config, or a head with no GPU chooses the CPU.")
    is_elsewhere = bool(nodes or (config and config.is_manifest))
    starts_ray = not config and nodes is not None and nodes.size == 1
    plans = review(settings, problems, is_elsewhere, on_gpus=bool(nodes), may_listen=starts_ray)

    # These import vLLM, for which a mistyped setting need not wait.
    from deployments.local import machine
    from deployments.settings.sizing.advice import what_would_fit
    from deployments.settings.sizing.review import review_fits
    from thinkserve.commands import models_report, plan_report

    fits = {}
    if nodes:
        fits = review_fits(plans, nodes, problems)
    elif on_gpus := [plan for plan in plans if plan.spec.device == "gpu"]:
        if not is_elsewhere and machine.is_local_start() and (here := machine.as_nodes()):
            # A real start is not refused over an estimate, so its doubts are only notes here.
            doubts = Problems()
            fits = review_fits(on_gpus, here, doubts) if problems.engine_is_valid else {}
            notes += doubts.found
        else:
            notes.append("Add --nodes, such as --nodes 2x8xH100, to see placement and memory.")
    contexts = [fit.context for of_model in fits.values() for fit in of_model.values()]
    if chain_tokens and chain_tokens > (context := max(contexts, default=chain_tokens)):
        problems.add(f"--chain-tokens {chain_tokens} is more than the context, {context:,}.")
        chain_tokens = None

    tables = [rows for plan in plans for rows in _tables(plan, fits.get(plan.name), chain_tokens)]
    if plans[0].name:
        tables.append(models_report.rows(plans, fits))
    tables[-1]["Notes"] = tables[-1].get("Notes", []) + notes
    print("\n\n".join(map(plan_report.table, tables)), flush=True)
    # The advice gives all the nodes to one kind of group.
    fit = fits.get("", {}).get("both")
    if fit and fit.problems and problems.found:
        raise SettingsError(f"{SettingsError(*problems.found)}\n{what_would_fit(fit)}")
    problems.refuse()


def _tables(
    plan: "Plan", fits: "Fits | None", chain_tokens: int | None
) -> Iterator[dict[str, list[str]]]:
    from thinkserve.commands import fit_report, plan_report

    for each in plan.roles:
        rows = plan_report.rows(each)
        yield rows | fit_report.rows(each, fits[each.spec.role], chain_tokens) if fits else rows


def take_serve_config(engine: dict[str, Any]) -> serve_config.ServeConfig | None:
    """Read a Serve config that is given in the model's place or by `--config`, and remove it."""
    if str(engine.get("model")).lower().endswith((".yaml", ".yml")):
        path = engine.pop("model")
        if config := serve_config.read(path):
            return config
        raise SettingsError(
            f"{path} is no Serve config or RayService. Give a file of options by --config."
        )
    # A pipe can be read only once, so it is left to the reader of options.
    is_file = os.path.isfile(os.path.expanduser(engine.get("config") or ""))
    if is_file and (config := serve_config.read(engine["config"])):
        del engine["config"]
        return config
    return None
