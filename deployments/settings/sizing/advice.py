"""What would fit, when a layout does not. Every suggestion has passed the same checks."""

from collections.abc import Iterator

from deployments.engine import boot
from deployments.settings.sizing.fit import Fit, Layout, SizedModel
from deployments.settings.sizing.nodes import GPUS, Nodes
from deployments.settings.wide_ranks import USUAL_NODE_GPUS, nodes_for, wide_rank_problems
from ubatch.gpu.config import option_problems

_MOST_LAYOUTS = 3
_NODE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_TENSOR_SIZES = (1, 2, 4, 8)


def what_would_fit(refused: Fit) -> str:
    model, layout, nodes = refused.model, refused.layout, refused.nodes
    if here := [*_across_nodes(refused), *_fitting(model, layout, nodes)]:
        found = [_flags(each.layout, layout) for each in here[:_MOST_LAYOUTS]]
        return _listed(f"These would fit {nodes}:", found)
    more_nodes = (nodes._replace(size=size) for size in _NODE_COUNTS if size > nodes.size)
    larger_gpus = (
        nodes._replace(kind=kind, gpu=gpu)
        for kind, gpu in GPUS.items()
        if gpu.mib > nodes.gpu.mib or gpu.capability > nodes.gpu.capability
    )
    sizes = [size for size in _TENSOR_SIZES if nodes.gpus_each < size <= USUAL_NODE_GPUS]
    larger_nodes = (nodes._replace(gpus_each=size) for size in sizes)
    usual = (Nodes(size, USUAL_NODE_GPUS, "H100", GPUS["H100"]) for size in _NODE_COUNTS)
    found = []
    for clusters in (larger_nodes, more_nodes, larger_gpus, usual):
        if found and clusters is usual:  # It is a last resort, as it may change everything.
            break
        fits = (fit for cluster in clusters for fit in _fitting(model, layout, cluster))
        if fit := next(fits, None):
            found.append(f"--nodes {fit.nodes} {_flags(fit.layout, layout)}")
    none = f"No layout was found that fits {nodes} with room to spare."
    if not found:
        return f"{none} Choose a smaller or more quantized model, or a shorter --max-model-len."
    return _listed(f"{none} These would fit:", found)


def _across_nodes(refused: Fit) -> Iterator[Fit]:
    """The user's own layout, if all that it lacks is the right `nnodes`."""
    given, nodes = refused.layout, refused.nodes
    nnodes = nodes_for(boot.workers_per_rank(given.args), nodes.gpus_each)
    layout = given.changed(given.groups, nnodes=nnodes)
    if nnodes != given.args.nnodes and not any(wide_rank_problems(layout.args)):
        fit = Fit.of(refused.model, layout, nodes)
        if not (fit.problems or fit.is_tight):
            yield fit


def _fitting(model: SizedModel, given: Layout, nodes: Nodes) -> list[Fit]:
    """For each tensor-parallel size, the smallest groups that fit. The roomiest come first."""
    found = []
    for tensor in (size for size in _TENSOR_SIZES if size <= nodes.gpus_each):
        fits = (Fit.of(model, each, nodes) for each in _layouts(model, given, nodes, tensor))
        if fit := next((each for each in fits if not (each.problems or each.is_tight)), None):
            found.append(fit)
    return sorted(found, key=_chains, reverse=True)


def _layouts(model: SizedModel, given: Layout, nodes: Nodes, tensor: int) -> Iterator[Layout]:
    ranks, experts = nodes.size * (nodes.gpus_each // tensor), model.config.get_num_experts()
    sizes = [size for size in range(1, min(ranks, experts or 1) + 1) if ranks % size == 0]
    for size in sizes:
        layout = given.changed(
            ranks // size,
            data_parallel_size=size,
            tensor_parallel_size=tensor,
            pipeline_parallel_size=1,
            nnodes=1,
            enable_expert_parallel=size > 1 or given.args.enable_expert_parallel,
        )
        if not any(option_problems(vars(layout.args), experts)):
            yield layout


def _chains(fit: Fit) -> int:
    return fit.layout.ranks * fit.memory.chains(fit.context) if fit.memory else 0


def _flags(layout: Layout, given: Layout) -> str:
    """Added to the refused command, these give `layout`."""
    args = layout.args
    words = [
        f"--groups {layout.groups}",
        f"--data-parallel-size {args.data_parallel_size}",
        f"--tensor-parallel-size {args.tensor_parallel_size}",
        *[f"--pipeline-parallel-size {args.pipeline_parallel_size}"]
        * (given.args.pipeline_parallel_size > 1),
        *[f"--nnodes {args.nnodes}"] * (args.nnodes != given.args.nnodes),
        *["--enable-expert-parallel"] * args.enable_expert_parallel,
    ]
    return " ".join(words)


def _listed(title: str, lines: list[str]) -> str:
    return "\n    ".join([title, *lines])
