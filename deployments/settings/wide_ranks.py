"""Checks for ranks that span nodes, or that have pipeline stages."""

import argparse
from collections.abc import Iterator

import ray

from deployments.engine import boot
from deployments.engine.spec import EngineSpec
from deployments.settings import vllm_options

USUAL_NODE_GPUS = 8


def wide_rank_problems(args: argparse.Namespace) -> Iterator[str]:
    if args.pipeline_parallel_size > 1 and (args.enable_dbo or args.ubatch_size > 1):
        yield (
            "vLLM cannot run microbatches in a pipeline. Drop engine.pipeline_parallel_size, or "
            "drop engine.ubatch_size and engine.enable_dbo."
        )
    if args.nnodes > 1:
        yield from _problems_across_nodes(args)


def _problems_across_nodes(args: argparse.Namespace) -> Iterator[str]:
    nnodes, workers = f"engine.nnodes={args.nnodes}", boot.workers_per_rank(args)
    if args.data_parallel_size > 1:
        yield (
            f"{nnodes} does not combine with engine.data_parallel_size={args.data_parallel_size}. "
            "Unlike vLLM's, it counts the nodes of one rank. If each rank fits on a node, leave it "
            "out, and Ray spreads the ranks. Otherwise set `groups` for more copies of the model."
        )
    elif workers % args.nnodes:
        yield (
            f"{nnodes} must divide the {workers} worker(s) of a rank, which has one for each of "
            "its GPUs. Set engine.tensor_parallel_size or engine.pipeline_parallel_size to match."
        )
    if args.distributed_executor_backend not in (None, "mp"):
        yield f"{nnodes} needs vLLM's mp executor. Drop engine.distributed_executor_backend."
    for name in ("master_addr", "master_port"):
        if getattr(args, name) != vllm_options.parser().get_default(name):
            yield f"Drop engine.{name}: thinkserve chooses where the nodes of a rank meet."


def nodes_for(gpus: int, gpus_each: int) -> int:
    """The fewest nodes over which a rank's GPUs divide evenly."""
    return next(n for n in range(1, gpus + 1) if gpus % n == 0 and gpus // n <= gpus_each)


def how_to_span(gpus: int, gpus_each: int) -> str:
    count = nodes_for(gpus, gpus_each)
    return f"Set engine.nnodes={count} (--nnodes {count}) for it to span {count} nodes."


def too_wide_for_a_node(spec: EngineSpec) -> Iterator[str]:
    """Ray would wait for ever for such a node. It may yet add one of a usual size, though."""
    nodes = ray.nodes() if ray.is_initialized() else []
    most = max([USUAL_NODE_GPUS, *(int(node["Resources"].get("GPU", 0)) for node in nodes)])
    if spec.gpus_per_rank > most and "nnodes" not in spec.options:
        yield (
            f"A rank needs {spec.gpus_per_rank} GPUs, and no node is known to have more than "
            f"{most}. {how_to_span(spec.gpus_per_rank, most)} If your nodes are that large, set "
            "engine.nnodes=1."
        )
