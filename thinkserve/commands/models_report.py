"""The last table of a dry run with several models: what they take together."""

from collections.abc import Iterator, Mapping, Sequence

from deployments.settings.plan import Plan
from deployments.settings.sizing.review import Fits, fit_at_once
from thinkserve.commands import plan_report


def rows(plans: Sequence[Plan], fits: Mapping[str, Fits]) -> dict[str, list[str]]:
    width = max(len(plan.name) for plan in plans)
    return {
        "All models": [f"{plan.name:{width}}  {_size(plan)}" for plan in plans],
        "GPUs": list(_gpus(plans)),
        "When awake": list(_awake(plans, fits)),
        "Tenants": list(plan_report.tenants(plans[0])),
    }


def _size(plan: Plan) -> str:
    ranks = sum(each.spec.ranks for each in plan.awake.roles)
    where = f"{plan.awake.gpus} GPU(s)" if plan.spec.device == "gpu" else "the CPU"
    return f"{ranks} rank(s) on {where}" + (", and none while idle" if plan.sleeps else "")


def _gpus(plans: Sequence[Plan]) -> Iterator[str]:
    always, awake = sum(plan.gpus for plan in plans), sum(plan.awake.gpus for plan in plans)
    if awake:
        yield f"{always} always" + (f", and {awake} with all awake" if awake > always else "")


def _awake(plans: Sequence[Plan], fits: Mapping[str, Fits]) -> Iterator[str]:
    sleepers = {
        plan.name: fits[plan.name]["both"] for plan in plans if plan.sleeps and plan.name in fits
    }
    for name, fit in sleepers.items():
        yield f"{name} {'does not fit' if fit.problems else 'fits'} beside those that never sleep"
    if len(sleepers) > 1 and not any(fit.problems for fit in sleepers.values()):
        if fit_at_once(list(sleepers.values())):
            yield "They also fit all at once."
        else:
            yield "They do not fit all at once: one may wait for another to fall asleep."
