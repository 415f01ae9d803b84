"""What the Controller, the ranks and the Gateways tell one another about adapters."""

import argparse
import zlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from pydantic import BaseModel, ConfigDict

ADAPTERS = "adapters"
"""What a new Gateway joins as, to get the adapters of all models, whether they are up or not."""
LOAD_TIMEOUT_S = 600
"""Enough to download an adapter."""


def adapter_id(*identity: object) -> int:
    """A worker knows an adapter by its id alone, and vLLM counts ids up in each front end.

    Two Gateways that met adapters in a different order would get each other's weights.
    """
    return zlib.crc32(ascii(identity).encode()) >> 1 or 1


class Adapter(BaseModel):
    """One version of an adapter. The same name with other weights is another `Adapter`."""

    model_config = ConfigDict(frozen=True)

    name: str
    path: str
    is_3d_lora_weight: bool = False
    digest: str = ""
    """A hash of its files. Empty until a rank has read them."""

    @property
    def id(self) -> int:
        return adapter_id(self.name, self.digest)


@dataclass(frozen=True)
class AdapterSetup:
    """What a deploy says about one model's adapters."""

    base: str
    """Names the weights that they apply to. Empty without `enable_lora`."""
    served_names: tuple[str, ...]
    modules: Mapping[str, str]
    """The paths in `lora_modules`, by name."""

    @classmethod
    def of(cls, args: argparse.Namespace) -> Self:
        return cls(
            f"{args.model}@{args.revision or ''}" if args.enable_lora else "",
            tuple(args.served_model_name or [args.model]),
            {each.name: each.path for each in args.lora_modules or ()},
        )


class Overrides(BaseModel):
    """How one model's adapters differ from those that it was deployed with."""

    model_config = ConfigDict(frozen=True)

    base: str = ""
    modules: Mapping[str, str] = {}
    """With `base`, this says which deploy they apply to."""
    loaded: dict[str, Adapter] = {}
    hidden: dict[str, str] = {}
    """The entries of `lora_modules` that were unloaded or replaced."""

    @property
    def names(self) -> set[str]:
        return self.loaded.keys() | (self.modules.keys() - self.hidden.keys())

    def is_for(self, setup: AdapterSetup) -> bool:
        return (self.base, self.modules) == (setup.base, setup.modules)


class LiveAdapters(Overrides):
    """The overrides of the newest deploy, and of those that it is replacing. This is stored."""

    version: int = 0
    earlier: tuple[Overrides, ...] = ()
    """Kept until a rollout is over, as the old engines still serve and it may be rolled back."""

    @property
    def deploys(self) -> tuple[Overrides, ...]:
        return self, *self.earlier

    @property
    def loaded_in_any(self) -> set[str]:
        return {name for each in self.deploys for name in each.loaded}


class KnownModules(NamedTuple):
    """What the Controller knows of a deploy's `lora_modules`, by name."""

    digests: Mapping[str, str] = {}
    """Of the files that the deploy's first rank read."""
    hidden: Container[str] = ()
    """Those that were unloaded or replaced, so that only older streams name them."""


class Refusal(NamedTuple):
    """Why nothing changed, in the terms of vLLM's errors."""

    status: int
    message: str
    type: str = "InvalidUserInput"


class AdapterRank(Protocol):
    async def prepare_adapter(self, adapter: Adapter) -> Adapter | Refusal:
        """Load the files that are at its path now, and return it with their digest."""

    async def keep_adapters(self, version: int, wanted: Sequence[Adapter], only: bool) -> None:
        """Load any that the rank lacks. With `only`, free the others once they are idle."""

    async def module_digests(self) -> dict[str, str]:
        """Those of the entries of `lora_modules` that the rank holds, by name."""

    async def keep_modules(self, known: KnownModules) -> None:
        """Serve those entries only from the known files, and load any that the rank lacks."""


class AdapterGateway(Protocol):
    async def serve_adapters(self, model: str, live: LiveAdapters) -> set[Adapter]:
        """Give new requests these adapters. Returns those that open requests use."""


class AdapterStore(Protocol):
    """The Controller. None means that the change is stored, and that every replica has it."""

    async def load_adapter(
        self, model: str, adapter: Adapter, in_place: bool
    ) -> Refusal | None: ...

    async def unload_adapter(self, model: str, name: str) -> Refusal | None: ...

    async def known_modules(self, model: str, config_hash: str) -> KnownModules:
        """For a rank that is about to load its `lora_modules`."""
