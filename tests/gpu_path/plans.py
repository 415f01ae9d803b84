"""Run on a host: plan for `--nodes`, and ask vLLM the same questions."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch


class DryRun(NamedTuple):
    exit_code: int
    plan: str
    errors: str


def dry_run(words):
    from thinkserve.cli import main

    with redirect_stdout(io.StringIO()) as plan, redirect_stderr(io.StringIO()) as errors:
        code = main(["serve", "--dry-run", *words.split()])
    return DryRun(code, " ".join(plan.getvalue().split()), errors.getvalue())


def dry_run_without_transformers(model):
    with patch("deployments.settings.sizing.weights.transformers", None):
        return dry_run(f"{model} --nodes 1xH100")


def _fit(words, nodes):
    from deployments.problems import Problems
    from deployments.settings.sizing.nodes import Nodes
    from deployments.settings.sizing.review import review_fits
    from tests.deployments.settings.reading import checked_plan, served

    plan, problems = checked_plan(served("--device=gpu", *words.split())), Problems()
    fits = review_fits([plan], Nodes.parse(nodes), problems)
    assert fits, problems.found
    return plan, fits[plan.name][plan.spec.role]


def weights(words):
    """The parameters, the checkpoint's bytes, and the bytes on each GPU."""
    _, fit = _fit(words, "2x8xH100")
    assert not fit.model.weights.is_rough
    return fit.model.weights.parameters, fit.model.weights.checkpoint_bytes, fit.memory.weights


def weights_of_stages(words):
    from vllm.config import ParallelConfig

    plan, fit = _fit(words, "2x8xH100")
    stages = plan.args.pipeline_parallel_size
    parallel = ParallelConfig(pipeline_parallel_size=stages, distributed_executor_backend="mp")
    return [fit.model.weights.on_a_gpu(fit.model.config, parallel, i) for i in range(stages)]


def chain_bytes(words, tokens):
    return _fit(words, "2x8xH100")[1].memory.cost.bytes_for(tokens)


def ours_and_vllms(words):
    """From each: how many requests of the full context fit, and the limits of a step."""
    from vllm.v1.core import kv_cache_planning
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    from deployments.engine import boot
    from tests.rehearsal import memory

    plan, fit = _fit(f"{words} --cluster-probe-slots 0", "2x8xH100")
    cache = int(fit.memory.cache())
    config = boot.engine_config(plan.spec.rank, {"data_parallel_size": plan.spec.group_size})
    config.cache_config.kv_cache_layout = "LBNHC"
    memory.add_state_layers(config)
    layers = [memory.kv_cache_layers(config)]
    groups = kv_cache_planning.get_global_kv_cache_groups(config, layers)
    (planned,) = kv_cache_planning.get_kv_cache_configs(config, layers, [cache], groups)
    sizes = config.scheduler_config
    return (cache / fit.memory.needed_to_start(fit.context), *fit.memory.limits), (
        get_max_concurrency_for_kv_cache_config(config, planned),
        sizes.max_num_seqs,
        sizes.max_num_batched_tokens,
    )


def recipe(words):
    """What a documented command with `--nodes` starts: each rank's config, on this host's GPUs."""
    from tests.gpu_path import ranks
    from thinkserve.cli import parse_arguments
    from thinkserve.commands.dry_run import take_serve_config
    from thinkserve.commands.serve import settings_from

    if (run := dry_run(" ".join(words))).exit_code:
        return ranks.Outcome([run.errors])
    args = parse_arguments(["serve", *words])
    settings = settings_from(args)
    config = take_serve_config(settings["engine"])
    return ranks.on_a_cluster(config.args if config else settings, args.nodes.gpus_each)
