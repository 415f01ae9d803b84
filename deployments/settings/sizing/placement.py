"""Which GPUs each rank gets, if Ray packs the ranks onto empty nodes in order."""

from collections.abc import Sequence
from typing import NamedTuple

from deployments.settings.sizing.nodes import Nodes


class Share(NamedTuple):
    """The GPUs that a rank holds on one node."""

    node: int
    gpus: range


class PlacedRank(NamedTuple):
    group: int
    rank: int
    shares: tuple[Share, ...]


def place(groups: Sequence[Sequence[int]], nodes: Nodes) -> list[PlacedRank]:
    """`groups` has the number of GPUs of each rank of each group.

    Raises a `ValueError` that gives the reason if they do not all fit.
    """
    node, used, placed = 0, 0, []
    for group, ranks in enumerate(groups):
        for rank, gpus in enumerate(ranks):
            if used + gpus > nodes.gpus_each:
                node, used = node + 1, 0
            if node == nodes.size or gpus > nodes.gpus_each:
                raise ValueError(_why_not(sum(map(sum, groups)), gpus, nodes))
            placed.append(PlacedRank(group, rank, (Share(node, range(used, used + gpus)),)))
            used += gpus
    return placed


def _why_not(needed: int, of_rank: int, nodes: Nodes) -> str:
    if of_rank > nodes.gpus_each:
        return (
            f"A rank needs {of_rank} GPUs, and a node of {nodes} has {nodes.gpus_each}. "
            "A rank cannot span nodes."
        )
    if needed > nodes.gpus:
        return f"The ranks need {needed} GPUs in all, and {nodes} has {nodes.gpus}."
    return (
        f"A node of {nodes} holds {nodes.gpus_each // of_rank} rank(s) of {of_rank} GPUs, and "
        f"there are {needed // of_rank} to place. A rank cannot span nodes."
    )
