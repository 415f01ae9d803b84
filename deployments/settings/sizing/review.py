"""Fit a plan to a cluster, and add what would stop it to the problems."""

from collections.abc import Iterator

from cluster.config import Role
from deployments.problems import Problems, explain
from deployments.settings import prefill_names
from deployments.settings.plan import Plan
from deployments.settings.sizing.fit import Fit, Layout, SizedModel
from deployments.settings.sizing.nodes import Nodes
from deployments.settings.sizing.placement import OtherRole, PlacedRank


def review_fits(plan: Plan, nodes: Nodes, problems: Problems) -> dict[Role, Fit]:
    """A fit for each role, or none if the model or its options leave nothing to estimate."""
    if not problems.engine_is_valid:
        return {}
    if plan.shape is None:
        problems.add(
            f"model={plan.args.model!r} cannot be read from this machine, so its memory is "
            "unknown. Plan with its name on the Hub, or with a folder that holds its config."
        )
        return {}
    try:
        fits = dict(_fits(plan, nodes))
    except Exception as error:  # vLLM refuses a model or an option with errors of every type.
        problems.add(*(f"Cannot plan for {nodes}: {reason}" for reason in explain(error)))
        return {}
    for role in (each.spec.role for each in plan.roles):
        with prefill_names.problems_of(role, problems) as found:
            found.add(*_problems_of(fits[role]))
    return fits


def _fits(plan: Plan, nodes: Nodes) -> Iterator[tuple[Role, Fit]]:
    model = SizedModel.read(plan.args)
    gpus = sum(each.spec.gpus for each in plan.roles)
    placed: list[PlacedRank] = []
    # The larger groups go first, so that the smaller ones do not break up a node that they need.
    for each in sorted(plan.roles, key=lambda it: it.spec.gpus // it.spec.groups, reverse=True):
        spec = each.spec
        layout = Layout(spec.groups, each.args, OtherRole(gpus - spec.gpus, placed))
        fit = Fit.of(model, layout.changed(spec.groups, data_parallel_size=spec.group_size), nodes)
        placed = fit.ranks
        yield spec.role, fit


def _problems_of(fit: Fit) -> Iterator[str]:
    yield from fit.problems
    if fit.memory and (limits := fit.memory.limits).seqs > limits.tokens:
        yield (
            f"engine.max_num_batched_tokens={limits.tokens} must be at least "
            f"engine.max_num_seqs={limits.seqs}."
        )
