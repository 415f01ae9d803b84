"""Fit a plan to a cluster, and add what would stop it to the problems."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cluster.config import Role
from deployments.problems import Problems, explain
from deployments.settings import model_names, prefill_names
from deployments.settings.plan import Plan
from deployments.settings.sizing import sharing
from deployments.settings.sizing.fit import Fit, Layout, SizedModel
from deployments.settings.sizing.nodes import Nodes
from deployments.settings.sizing.placement import TOO_FEW_GPUS, OtherRole, PlacedRank

Fits = dict[Role, Fit]


def review_fits(plans: Sequence[Plan], nodes: Nodes, problems: Problems) -> dict[str, Fits]:
    """A fit for each role of each model, or none if one of them leaves nothing to estimate.

    A model that sleeps is placed as it would wake, beside those that never sleep.
    """
    if not problems.engine_is_valid:
        return {}
    found = {plan.name: Problems() for plan in plans}
    models = {plan.name: _sized(plan, nodes, found[plan.name]) for plan in plans}
    readable, fits = {name: model for name, model in models.items() if model}, {}
    if len(readable) == len(plans):
        try:
            fits = _fits_together(plans, readable, nodes)
        except Exception as error:  # vLLM refuses an option with errors of every type.
            problems.add(*_cannot_plan(nodes, error))
    gpus = {plan.name: plan.awake.gpus for plan in plans}
    shortages = list(sharing.shortages(plans, gpus, nodes.gpus, str(nodes), sharing.GPUS))
    for plan in plans if fits else ():
        for role in (each.spec.role for each in plan.roles):
            with prefill_names.problems_of(role, found[plan.name]) as own:
                # A shortage says the same, and names the models.
                own.add(*_problems_of(fits[plan.name][role], TOO_FEW_GPUS if shortages else ()))
    problems.add(*shortages)
    if "" in found:
        problems.add(*found[""].found)
    else:
        model_names.report(found, problems)
    return fits


def _sized(plan: Plan, nodes: Nodes, problems: Problems) -> SizedModel | None:
    if plan.shape is None:
        problems.add(
            f"model={plan.args.model!r} cannot be read from this machine, so its memory is "
            "unknown. Plan with its name on the Hub, or with a folder that holds its config."
        )
        return None
    try:
        return SizedModel.read(plan.args)
    except Exception as error:  # vLLM refuses a model with errors of every type.
        problems.add(*_cannot_plan(nodes, error))
        return None


def _cannot_plan(nodes: Nodes, error: Exception) -> Iterator[str]:
    return (f"Cannot plan for {nodes}: {reason}" for reason in explain(error))


def _fits_together(
    plans: Sequence[Plan], models: dict[str, SizedModel], nodes: Nodes
) -> dict[str, Fits]:
    fits: dict[str, Fits] = {plan.name: {} for plan in plans}
    gpus = sum(plan.gpus for plan in plans)
    placed: list[PlacedRank] = []
    # The larger groups go first, so that the smaller ones do not break up a node that they need.
    for each in sorted((each for plan in plans for each in plan.roles), key=_turn):
        spec = each.awake.spec
        layout = Layout(spec.groups, each.args, OtherRole(gpus - each.spec.gpus, placed))
        layout = layout.changed(spec.groups, data_parallel_size=spec.group_size)
        fit = fits[each.name][spec.role] = Fit.of(models[each.name], layout, nodes)
        placed = placed if each.sleeps else placed + fit.ranks
    return fits


def _turn(plan: Plan) -> tuple[bool, int]:
    return plan.sleeps, -plan.spec.group_size * plan.spec.gpus_per_rank


def _problems_of(fit: Fit, leave_out: str | tuple[()]) -> Iterator[str]:
    yield from (problem for problem in fit.problems if not problem.startswith(leave_out))
    if fit.memory and (limits := fit.memory.limits).seqs > limits.tokens:
        yield (
            f"engine.max_num_batched_tokens={limits.tokens} must be at least "
            f"engine.max_num_seqs={limits.seqs}."
        )


def fit_at_once(sleepers: Sequence[Fit]) -> bool:
    """Whether models that each fit beside those that never sleep can all be awake together."""
    placed = list(sleepers[0].layout.other.placed)
    for fit in sorted(sleepers, key=lambda it: -_gpus_of(it.ranks)):
        try:
            beside = OtherRole(_gpus_of(placed), placed)
            placed += replace(fit.layout, other=beside).placed_on(fit.nodes)
        except ValueError:
            return False
    return True


def _gpus_of(ranks: Sequence[PlacedRank]) -> int:
    return sum(len(share.gpus) for rank in ranks for share in rank.shares)
