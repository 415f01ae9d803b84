"""Fit a plan to a cluster, and add what would stop it to the problems."""

from deployments.problems import Problems, explain
from deployments.settings.plan import Plan
from deployments.settings.sizing.fit import Fit, Layout, SizedModel
from deployments.settings.sizing.nodes import Nodes


def review_fit(plan: Plan, nodes: Nodes, problems: Problems) -> Fit | None:
    """None if the model or its options leave nothing to estimate."""
    if not problems.engine_is_valid:
        return None
    if plan.shape is None:
        problems.add(
            f"model={plan.args.model!r} cannot be read from this machine, so its memory is "
            "unknown. Plan with its name on the Hub, or with a folder that holds its config."
        )
        return None
    spec, args = plan.spec, plan.args
    layout = Layout(spec.groups, args).changed(spec.groups, data_parallel_size=spec.group_size)
    try:
        fit = Fit.of(SizedModel.read(args), layout, nodes)
    except Exception as error:  # vLLM refuses a model or an option with errors of every type.
        problems.add(*(f"Cannot plan for {nodes}: {reason}" for reason in explain(error)))
        return None
    problems.add(*fit.problems)
    if fit.memory and (limits := fit.memory.limits).seqs > limits.tokens:
        problems.add(
            f"engine.max_num_batched_tokens={limits.tokens} must be at least "
            f"engine.max_num_seqs={limits.seqs}."
        )
    return fit
