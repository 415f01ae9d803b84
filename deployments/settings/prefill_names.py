"""Which `prefill.engine.*` options there are, and how a refusal names them.

The checks speak of `engine.*`. They run again for the prefill groups, and are then reworded.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from cluster.config import Role
from deployments.engine.spec import READ_ONLY_BY_A_GATEWAY
from deployments.problems import Problems
from deployments.settings import PREFILL_OPTIONS, vllm_options
from deployments.settings.flag_names import flag_for

# These decide where and how fast a prompt is computed. Any other may change what its blocks hold,
# which NIXL does not always notice.
_GROUPS_THAT_MAY_DIFFER = (
    "ParallelConfig SchedulerConfig CompilationConfig KernelConfig OffloadConfig "
    "ObservabilityConfig LoggingConfig"
)
_OTHERS_THAT_MAY_DIFFER = (
    "gpu_memory_utilization kv_cache_memory_bytes enable_extensible_kv_cache "
    "num_gpu_blocks_override enforce_eager compilation_config kernel_config optimization_level "
    "performance_mode mamba_prefill_backend gdn_prefill_backend kda_prefill_backend "
    "kv_events_config profiler_config watchdog_config disable_log_stats"
)
_MUST_MATCH = {"disable_hybrid_kv_cache_manager", *READ_ONLY_BY_A_GATEWAY}
_OUR_NAMES = {
    "`groups`": "prefill.groups",
    "--groups": "--prefill-groups",
    "cluster.max_groups": "prefill.max_groups",
}
_SETTING = r"(?<![\w.])engine\.(?=\w)"


@cache
def options_that_may_differ() -> frozenset[str]:
    names = vllm_options.options_under(*_GROUPS_THAT_MAY_DIFFER.split())
    return frozenset(names.union(_OTHERS_THAT_MAY_DIFFER.split()) - _MUST_MATCH)


def of_a_given_option(problem: str) -> str:
    """A problem with the name or the value of an option that was given under `prefill.engine`."""
    return re.sub(_SETTING, f"{PREFILL_OPTIONS}.", problem)


def of_the_layout(text: str) -> str:
    """`text`, with the prefill groups' own name for each setting in which they may differ."""

    def renamed(found: re.Match[str]) -> str:
        is_flag, action = found[0].startswith("--"), vllm_options.action_of(found[1])
        if action is None or action.dest not in options_that_may_differ():
            return found[0]
        name = f"{PREFILL_OPTIONS}.{found[1]}"
        return flag_for(name) if is_flag else name

    for theirs, ours in _OUR_NAMES.items():
        text = text.replace(theirs, ours)
    return re.sub(rf"{_SETTING}(\w+)", renamed, re.sub(r"(?<![\w-])--([\w-]+)", renamed, text))


@contextmanager
def problems_of(role: Role, problems: Problems) -> Iterator[Problems]:
    """Where to add the problems of one kind of group. One that both have is reported only once."""
    if role != "prefill":
        yield problems
        return
    own = Problems()
    own.engine_is_valid = problems.engine_is_valid
    yield own
    new = [each for each in own.found if each not in problems.found]
    problems.add(*(f"In the prefill groups: {of_the_layout(each)}" for each in new))
    problems.engine_is_valid &= own.engine_is_valid
