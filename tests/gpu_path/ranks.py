"""Run on a host: take a start as far as each rank's `VllmConfig`, and say what came of it."""

import argparse
from dataclasses import dataclass, field
from unittest.mock import patch

from tests.support.server import free_port

# What is really free depends on the servers that other tests run meanwhile.
FREE_MEMORY_BYTES = 16 * 2**30


@dataclass
class Outcome:
    problems: list[str] = field(default_factory=list)
    options: dict = field(default_factory=dict)
    ranks: list[dict] = field(default_factory=list)


def thinkserve_serve(words):
    from thinkserve.commands import serve

    parser = argparse.ArgumentParser(allow_abbrev=False)
    serve.add_arguments(parser)
    args, args_of_vllm = parser.parse_known_args(words)
    args.vllm_words = args_of_vllm
    return on_one_machine(serve.settings_from(args))


def on_one_machine(args):
    from deployments import builder
    from deployments.problems import Problems

    problems = Problems()
    with patch("deployments.local.machine.free_memory_bytes", return_value=FREE_MEMORY_BYTES):
        plans = builder.review(args | {"engine.port": free_port()}, problems)
    if problems.found:
        return Outcome(problems.found, plans[0].spec.options)
    return _each_role(plans, gpus_per_node=8)


def on_a_cluster(args, gpus_per_node):
    from tests.deployments.settings.reading import checked_plan, each_model

    plans = [checked_plan(settings, name=name) for name, settings in each_model(args).items()]
    return _each_role(plans, gpus_per_node)


def vllm_serve(words):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    from deployments.settings import vllm_options
    from ubatch.gpu.checks import config_problems

    options = vllm_options.from_command_line(words)
    args = AsyncEngineArgs.from_cli_args(vllm_options.parse(options))
    config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    problems = [] if current_platform.is_cpu() else list(config_problems(config))
    return Outcome(problems, options, [_summary(config)])


def _each_role(plans, gpus_per_node):
    """A model that sleeps is taken as awake."""
    outcome, gpus_used = Outcome(options=plans[0].spec.options), 0
    for each in (each for plan in plans for each in plan.awake.roles):
        of_role = _each_rank(each.spec, gpus_per_node, gpus_used)
        outcome.problems += of_role.problems
        outcome.ranks += [rank | {"role": each.spec.role} for rank in of_role.ranks]
        gpus_used += each.spec.gpus
    return outcome


def _each_rank(spec, gpus_per_node, gpus_used):
    """What `Engine` does before it starts a core, where Ray has packed the ranks onto nodes."""
    from deployments.engine import boot, gang

    arrivals, rank = [], spec.rank
    for replica in range(spec.groups * rank.gang_size):
        node, first = divmod(gpus_used + replica * rank.gpus_per_replica, gpus_per_node)
        gpus = list(range(first, first + rank.gpus_per_replica))
        arrivals.append(gang.Arrival(f"node-{node}", gpus, f"{replica:03}", "127.0.0.1", 29550))

    outcome = Outcome(options=spec.options)
    for index, arrival in enumerate(arrivals):
        first = index - index % rank.gang_size
        group = arrivals[first : first + rank.gang_size]
        find = gang.placement_in_rank if rank.nnodes > 1 else gang.placement_of
        placement = find(arrival.replica, "", group) if len(group) > 1 else gang.Placement("")
        given = {"device_ids": boot.device_ids(list(map(str, arrival.gpus)))}
        try:
            config = boot.engine_config(
                spec.rank, placement.options | (given if arrival.gpus else {})
            )
            boot.check_nodes(config, placement.nodes)
        except ValueError as error:
            return Outcome(str(error).splitlines(), spec.options)
        outcome.ranks.append(_summary(config))
    return outcome


def _summary(config):
    from tests.rehearsal import memory

    parallel, model = config.parallel_config, config.model_config
    on_gpus = config.device_config.device_type == "cuda"
    fits_itself = model.original_max_model_len == -1
    return {
        "gpus": parallel.assigned_physical_gpu_ids,
        "rank": parallel.data_parallel_rank,
        "backend": parallel.all2all_backend,
        "microbatches": parallel.num_ubatches,
        "budget": config.scheduler_config.max_num_batched_tokens,
        "cuda_graphs": on_gpus and bool(config.compilation_config.cudagraph_mode),
        "quantization": model.quantization,
        "reads_only_its_experts": parallel.enable_ep_weight_filter,
        "retention": config.cache_config.prefix_cache_retention_interval,
        "compile_cache": config.compilation_config.cache_dir,
        "context_fits": not on_gpus
        or memory.kv_cache_tokens(config) >= (8192 if fits_itself else model.max_model_len),
    }
