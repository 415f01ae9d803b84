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
    plan = review(settings, problems, is_elsewhere, on_gpus=bool(nodes), may_listen=starts_ray)

    # These import vLLM, for which a mistyped setting need not wait.
    from deployments.local import machine
    from deployments.settings.sizing.advice import what_would_fit
    from deployments.settings.sizing.review import review_fit
    from thinkserve.commands import fit_report, plan_report

    fit = None
    if nodes:
        fit = review_fit(plan, nodes, problems)
    elif plan.spec.device == "gpu":
        if not is_elsewhere and machine.is_local_start() and (here := machine.as_nodes()):
            # A real start is not refused over an estimate, so its doubts are only notes here.
            doubts = Problems()
            fit = review_fit(plan, here, doubts) if problems.engine_is_valid else None
            notes += doubts.found
        else:
            notes.append("Add --nodes, such as --nodes 2x8xH100, to see placement and memory.")
    if fit and chain_tokens and chain_tokens > fit.context:
        problems.add(f"--chain-tokens {chain_tokens} is more than the context, {fit.context:,}.")
        chain_tokens = None

    rows = plan_report.rows(plan) | (fit_report.rows(plan, fit, chain_tokens) if fit else {})
    rows["Notes"] = rows.get("Notes", []) + notes
    print(plan_report.table(rows), flush=True)
    if fit and fit.problems and problems.found:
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
