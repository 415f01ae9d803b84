"""What the Controller and the Gateways say to each other about early exit.

The Gateways are this resource's replicas, as it is there that a request gets its options. The
Controller adds their audits to each tenant's ledger, stores it, and then gives each Gateway a copy.
A server with no tenants has one ledger, whose tenant is "".
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from cluster.messages import AnswerKind, Audit, Versioned, WrittenAnswer
from deployments.adaptive.audit.ledger import Ledger
from deployments.adaptive.audit.served import Served
from deployments.adaptive.audit.served_model import ServedModel
from deployments.adaptive.config import AdaptiveSettings

MOST_LEDGERS = 100
"""Of tenants. Each takes up to 3 MB in the Controller, in the store and in every Gateway."""


@dataclass
class SharedLedger:
    ledger: Ledger
    revision: int = 0
    taken: dict[str, int] = field(default_factory=dict)
    """For each Gateway, the number of its last entry that is in the ledger."""
    tenant: str = ""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """The tenant's own settings, as last heard. The ledger's rule depends on them."""
    used_at: float = 0


class Entry(NamedTuple):
    number: int
    tenant: str
    counts: Audit | WrittenAnswer | Served


class Overrides(NamedTuple):
    """A tenant's own settings, as one Gateway knows them."""

    since: float
    """When it first saw them. Gateways read a new tenants file at different times."""
    values: Mapping[str, Any]


@dataclass(frozen=True)
class LoopStatus:
    gateway: str
    applied: Versioned[AdaptiveSettings]
    model: ServedModel
    revisions: Mapping[str, int]
    """Those of its copies of the ledgers, by tenant."""
    new_entries: list[Entry]
    """Those that are not in its copies yet."""
    first_audits_running: set[tuple[str, AnswerKind]]
    """By tenant and kind."""
    tenants: Mapping[str, Overrides]


class LoopService(Protocol):
    """A Gateway, over a link from the Controller."""

    async def loop_status(self, heard: Mapping[str, int] | None = None) -> LoopStatus:
        """`heard` has each Gateway's last entry that this Controller need not be sent again."""

    async def configure_loop(self, target: Versioned[AdaptiveSettings]) -> LoopStatus:
        """Apply `target`, unless its version is below the Gateway's own."""

    async def use_ledger(self, shared: SharedLedger) -> None:
        """Choose thresholds from `shared`, unless its revision is below the Gateway's own."""

    async def keep_ledgers(self, tenants: frozenset[str]) -> None:
        """Only `tenants` have a ledger. If they are `MOST_LEDGERS`, audit no other."""
