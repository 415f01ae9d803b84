"""Which ranks can take a request, and the lightest of several choices."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar


class _Rank(Protocol):
    @property
    def group(self) -> str: ...
    @property
    def group_size(self) -> int: ...


Rank = TypeVar("Rank", bound=_Rank)
Choice = TypeVar("Choice")


def in_whole_groups(ranks: Iterable[Rank]) -> list[Rank]:
    """The ranks that can generate: an expert-parallel group needs every one of its own."""
    ranks = list(ranks)
    present = Counter(rank.group for rank in ranks)
    return [rank for rank in ranks if present[rank.group] == rank.group_size]


def least_loaded(choices: Sequence[Choice], load: Callable[[Choice], int], turn: int) -> Choice:
    """The choice with the least load. Ties rotate with `turn`."""
    start = turn % len(choices)
    return min([*choices[start:], *choices[:start]], key=load)
