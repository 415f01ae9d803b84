"""How the engines of prefill groups differ from those that decode."""

from typing import Any

from cluster.config import ClusterSettings
from deployments.problems import Problems
from deployments.settings import Settings, engine_options, vllm_options


def options_over(decode: dict[str, Any], settings: Settings, problems: Problems) -> dict[str, Any]:
    own = settings.model_copy(update={"model": None, "engine": settings.prefill.engine})
    return vllm_options.overridden(decode, engine_options.valid_options(own, problems))


def as_their_own(settings: Settings) -> Settings:
    """`settings` as if the prefill groups were the only ones."""
    cluster: ClusterSettings = settings.cluster.model_copy(
        update={"max_groups": max(settings.prefill.max_groups, 1), "probe_slots": 0}
    )
    # The other starting values are sizes, which were chosen for the engines that decode.
    scheduler = type(settings.scheduler)(policy=settings.scheduler.policy)
    changes = {"groups": settings.prefill.groups, "cluster": cluster, "scheduler": scheduler}
    return settings.model_copy(update=changes)
