"""Which GPUs each rank gets, if Ray packs the ranks onto empty nodes in order."""

from collections.abc import Sequence
from typing import NamedTuple

from deployments.settings.sizing.nodes import Nodes
from deployments.settings.wide_ranks import how_to_span


class Share(NamedTuple):
    """The GPUs that a rank holds on one node."""

    node: int
    gpus: range


class PlacedRank(NamedTuple):
    group: int
    rank: int
    shares: tuple[Share, ...]


class OtherRole(NamedTuple):
    """What the other kind of group, and any other models, take of the same nodes."""

    gpus: int = 0
    placed: Sequence[PlacedRank] = ()
    """Its ranks, if they were placed first."""


ALONE = OtherRole()
TOO_FEW_GPUS = "The ranks need"


def place(
    groups: Sequence[Sequence[int]], nodes: Nodes, nnodes: int = 1, other: OtherRole = ALONE
) -> list[PlacedRank]:
    """`groups` has the number of GPUs of each rank of each group. Each rank spans `nnodes` nodes.

    Raises a `ValueError` that gives the reason if they do not all fit.
    """
    if (needed := sum(map(sum, groups)) + other.gpus) > nodes.gpus:
        raise ValueError(f"{TOO_FEW_GPUS} {needed} GPUs in all, and {nodes} has {nodes.gpus}.")
    used, placed = [0] * nodes.size, []
    for share in (share for each in other.placed for share in each.shares):
        used[share.node] += len(share.gpus)
    for group, ranks in enumerate(groups):
        for rank, gpus in enumerate(ranks):
            each = gpus // nnodes
            roomy = [node for node in range(nodes.size) if used[node] + each <= nodes.gpus_each]
            if nnodes > 1:  # Ray spreads such a rank over the emptiest nodes.
                roomy.sort(key=used.__getitem__)
            if len(roomy) < nnodes:
                raise ValueError(_why_not(needed - other.gpus, gpus, nodes, nnodes, other))
            shares = [Share(n, range(used[n], used[n] + each)) for n in sorted(roomy[:nnodes])]
            placed.append(PlacedRank(group, rank, tuple(shares)))
            for share in shares:
                used[share.node] += each
    return placed


def _why_not(needed: int, of_rank: int, nodes: Nodes, nnodes: int, other: OtherRole) -> str:
    on_a_node = of_rank // nnodes
    if on_a_node > nodes.gpus_each:
        needs = f"{of_rank} GPUs" if nnodes == 1 else f"{on_a_node} GPUs on each node"
        return (
            f"A rank needs {needs}, and a node of {nodes} has "
            f"{nodes.gpus_each}. {how_to_span(of_rank, nodes.gpus_each)}"
        )
    if nnodes > nodes.size:
        return f"engine.nnodes={nnodes} needs as many nodes, and {nodes} has {nodes.size}."
    beside = f", beside the other groups' {other.gpus} GPUs" if other.placed else ""
    what = "rank(s)" if nnodes == 1 else "share(s)"
    return (
        f"A node of {nodes} holds {nodes.gpus_each // on_a_node} {what} of {on_a_node} GPUs, "
        f"and there are {needed // on_a_node} to place{beside}."
    )
