"""The rows of a dry run that say where the ranks go, and what their GPUs hold."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from deployments.settings.plan import Plan
from deployments.settings.sizing.fit import Fit, gib
from deployments.settings.sizing.memory import DOUBT, GpuMemory

_DEFAULT_CHAIN_TOKENS = 16384


def rows(plan: Plan, fit: Fit, chain_tokens: int | None) -> dict[str, list[str]]:
    nodes, weights = fit.nodes, fit.model.weights
    used = sum(len(share.gpus) for rank in fit.ranks for share in rank.shares)
    others = f", {used} by these groups" if fit.layout.other.gpus else ""
    used += fit.layout.other.gpus
    others += ", while it is awake" if plan.sleeps else ""
    found = {
        "Nodes": [f"{nodes}, with {gib(nodes.gpu.bytes)} on each GPU"],
        "Placement": [*_placement(fit), f"{used} of {nodes.gpus} GPUs are used{others}"],
        "Weights": [
            f"{weights.parameters / 1e9:,.1f} billion parameters, {gib(weights.checkpoint_bytes)}"
        ],
    }
    is_prefill = plan.spec.role == "prefill"
    if is_prefill:
        del found["Nodes"], found["Weights"]
    if not fit.ranks:
        found["Placement"] = ["none: the ranks do not fit these nodes"]
    elif fit.memory:
        tokens = min(chain_tokens or _DEFAULT_CHAIN_TOKENS, fit.context)
        found["On each GPU"] = list(_memory(fit.memory))
        found["Context"] = [f"{fit.context:,} tokens"]
        if not fit.problems:
            found["Prompts" if is_prefill else "Chains"] = list(
                _chains(plan, fit, fit.memory, tokens)
            )
    return found | {"Notes": list(_notes(plan, fit))}


def _placement(fit: Fit) -> Iterator[str]:
    """A line for each group on each node. Groups of one rank share a line."""
    if fit.layout.args.nnodes > 1:
        yield from _placement_across_nodes(fit)
        return
    is_alone = fit.layout.args.data_parallel_size == 1
    held = [(rank, share) for rank in fit.ranks for share in rank.shares]
    for (node, group), items in groupby(held, lambda it: (it[1].node, is_alone or it[0].group)):
        ranks, shares = zip(*items, strict=True)
        who = f"group {group}, {_span('rank', [each.rank for each in ranks])}"
        if is_alone:
            who = _span("group", [each.group for each in ranks])
        gpus = _span("GPU", [gpu for share in shares for gpu in share.gpus])
        each = f", {len(shares[0].gpus)} each" if len(ranks) > 1 else ""
        yield f"node {node}: {who} on {gpus}{each}"


def _placement_across_nodes(fit: Fit) -> Iterator[str]:
    """vLLM numbers a rank's workers stage by stage, and gives each node the next ones."""
    stages = fit.layout.args.pipeline_parallel_size
    for rank in fit.ranks:
        for index, share in enumerate(rank.shares):
            count = len(rank.shares)
            held = range(index * stages // count, -(-(index + 1) * stages // count))
            role = f"follower {index}" if index else "leader"
            what = f", pipeline {_span('stage', held)}" if stages > 1 else ""
            gpus = _span("GPU", share.gpus)
            yield f"node {share.node}: group {rank.group}, {role} on {gpus}{what}"


def _span(noun: str, numbers: Sequence[int]) -> str:
    return f"{noun}s {numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else f"{noun} {numbers[0]}"


def _memory(memory: GpuMemory) -> Iterator[str]:
    stage = f" in stage {memory.stage}, the fullest" if memory.stages > 1 else ""
    yield f"{gib(memory.weights):>9} of weights{stage}, counted from the model's config"
    yield f"{gib(memory.working):>9} to work in, a guess: CUDA, graphs, activations and buffers"
    source = "as set" if memory.fixed_cache else f"the rest of {gib(memory.usable)}"
    yield f"{gib(memory.fixed_cache or memory.cache()):>9} of KV cache, {source}"


def _chains(plan: Plan, fit: Fit, memory: GpuMemory, tokens: int) -> Iterator[str]:
    ranks, each = fit.layout.ranks, memory.chains(tokens)
    yield f"about {ranks * each:,} of {tokens:,} tokens fit, {each:,} on each rank"
    least, most = (ranks * memory.chains(tokens, error) for error in (DOUBT, -DOUBT))
    if least != most:
        yield f"{least:,} to {most:,} if the guess is wrong by {DOUBT:.0%}"
    if (slots := plan.settings.scheduler.max_num_seqs or memory.limits.seqs) < each:
        yield f"max_num_seqs lets {ranks * slots:,} run at once, {slots:,} on each rank"


def _notes(plan: Plan, fit: Fit) -> Iterator[str]:
    if fit.is_tight:
        yield "This is tight: the start fails if the GPUs need much more to work in than guessed."
    most = plan.spec.settings.max_groups
    if fit.ranks and most > fit.layout.groups:
        try:
            fit.layout.changed(most).placed_on(fit.nodes)
        except ValueError:
            yield f"Growing to {most} groups needs more nodes than these."
    if plan.spec.role != "prefill":
        yield from fit.caveats
