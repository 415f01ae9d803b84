"""`thinkserve serve --dry-run`: print the plan, for this machine or for `--nodes`."""

import os
from typing import Any

from deployments.builder import review
from deployments.problems import Problems, SettingsError
from deployments.settings import serve_config
from deployments.settings.sizing.nodes import Nodes
from ubatch.gpu.deepep_limits import QUEUE_DEPTH_VARIABLE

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
    [plan] = review(settings, problems, is_elsewhere, on_gpus=bool(nodes), may_listen=starts_ray)

    # These import vLLM, for which a mistyped setting need not wait.
    from deployments.local import machine
    from deployments.settings.sizing.advice import what_would_fit
    from deployments.settings.sizing.review import review_fits
    from thinkserve.commands import fit_report, plan_report

    fits = {}
    if nodes:
        fits = review_fits(plan, nodes, problems)
    elif plan.spec.device == "gpu":
        if not is_elsewhere and machine.is_local_start() and (here := machine.as_nodes()):
            # A real start is not refused over an estimate, so its doubts are only notes here.
            doubts = Problems()
            fits = review_fits(plan, here, doubts) if problems.engine_is_valid else {}
            notes += doubts.found
        else:
            notes.append("Add --nodes, such as --nodes 2x8xH100, to see placement and memory.")
    fit = fits.get(plan.spec.role)
    if fit and chain_tokens and chain_tokens > fit.context:
        problems.add(f"--chain-tokens {chain_tokens} is more than the context, {fit.context:,}.")
        chain_tokens = None

    tables = [plan_report.rows(each) for each in plan.roles]
    for each, rows in zip(plan.roles, tables, strict=True):
        rows |= fit_report.rows(each, fits[each.spec.role], chain_tokens) if fits else {}
    tables[-1]["Notes"] = tables[-1].get("Notes", []) + notes
    print("\n\n".join(map(plan_report.table, tables)), flush=True)
    # The advice gives all the nodes to one kind of group.
    if fit and fit.problems and problems.found and not plan.prefill:
        raise SettingsError(f"{SettingsError(*problems.found)}\n{what_would_fit(fit)}")
    problems.refuse()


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
