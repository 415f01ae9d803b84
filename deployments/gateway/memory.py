"""A limit on what requests hold in memory together, at the cost of the tenant that holds most."""

from collections import Counter


class Holding:
    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.size = 0
        self.is_evicted = False

    def on_eviction(self) -> None:
        """Let go of the memory. By default, the holder does so when it sees `is_evicted`."""


class SharedMemory:
    """When it is full, the tenant that holds most loses its oldest holding.

    With `spares_small`, that is its oldest of at least its average size, so that a flood of large
    holdings costs no small one, even on a server with no tenants.
    """

    def __init__(self, capacity: int, spares_small: bool) -> None:
        self.total = 0
        self._capacity = capacity
        self._spares_small = spares_small
        self._sizes: Counter[str] = Counter()
        self._holdings: dict[str, dict[Holding, None]] = {}
        """For each tenant, oldest first."""

    def grow(self, holding: Holding, amount: int) -> None:
        """This may evict any holding, including this one."""
        self._holdings.setdefault(holding.tenant, {})[holding] = None
        holding.size += amount
        self._sizes[holding.tenant] += amount
        self.total += amount
        while self.total > self._capacity:
            evicted = self._next_to_evict()
            self.release(evicted)
            evicted.is_evicted = True
            evicted.on_eviction()

    def release(self, holding: Holding) -> None:
        if holding not in (holdings := self._holdings.get(holding.tenant, {})):
            return
        del holdings[holding]
        self._sizes[holding.tenant] -= holding.size
        self.total -= holding.size
        holding.size = 0
        if not holdings:
            del self._holdings[holding.tenant], self._sizes[holding.tenant]

    def _next_to_evict(self) -> Holding:
        ((tenant, _),) = self._sizes.most_common(1)
        return self._first_to_go(tenant)

    def _first_to_go(self, tenant: str) -> Holding:
        holdings = self._holdings[tenant]
        least = self._sizes[tenant] // len(holdings) if self._spares_small else 0
        return next(each for each in holdings if each.size >= least)
