"""Whether several models fit beside each other. One that sleeps needs room only to wake."""

from collections.abc import Iterator, Mapping, Sequence

from deployments.settings import MODELS
from deployments.settings.plan import Plan

GPUS, MEMORY = "{:.0f} GPU(s)", "{:.1f} GiB of memory"


def shortages(
    plans: Sequence[Plan], needs: Mapping[str, float], present: float, where: str, unit: str
) -> Iterator[str]:
    """`needs` is what each takes when it is awake. One too large by itself is refused elsewhere."""
    if any(need > present for need in needs.values()):
        return
    always = {plan.name: needs[plan.name] for plan in plans if needs[plan.name] and not plan.sleeps}
    taken, has = sum(always.values()), f"and {where} has {unit.format(present)}"
    if taken > present:
        each = ", ".join(f"{name} {unit.format(need).split()[0]}" for name, need in always.items())
        yield (
            f"The models that never sleep need {unit.format(taken)} ({each}), {has}. "
            "Use fewer or smaller ones, or give some `groups: 0`."
        )
        return
    for name in (plan.name for plan in plans if plan.sleeps and taken + needs[plan.name] > present):
        yield (
            f"{MODELS}.{name} could never wake. It needs {unit.format(needs[name])}, the models "
            f"that never sleep take {unit.format(taken)}, {has}."
        )
