"""The adapters of all models, which share one space of names with the models themselves."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from cluster.config import GATEWAY
from cluster.transport.fleet import Member
from deployments.controller.adapters.model import ModelAdapters
from deployments.controller.adapters.service import ADAPTERS, Adapter, KnownModules, Refusal

_NO_SUCH_MODEL = Refusal(
    503, "A redeploy is adding or removing this model.", "ServiceUnavailableError"
)


@dataclass(frozen=True)
class _TakenNames:
    """The names that one model's adapters cannot have, as they are at each look."""

    models: Mapping[str, ModelAdapters]
    own: str

    def __contains__(self, name: object) -> bool:
        return any(
            name in each.setup.served_names or (model != self.own and name in each.names)
            for model, each in self.models.items()
        )


class AdapterKeeper:
    def __init__(self, models: Mapping[str, ModelAdapters]) -> None:
        self.models = models

    async def start(self) -> None:
        for name, each in self.models.items():
            await each.start(_TakenNames(self.models, name))

    async def run(self) -> None:
        await asyncio.gather(*(each.converge() for each in self.models.values()))

    async def admit(self, deployment: str, member: Member) -> None:
        if deployment == ADAPTERS:
            await asyncio.gather(*(each.admit(GATEWAY, member) for each in self.models.values()))
        elif member.model in self.models:
            await self.models[member.model].admit(deployment, member)

    def known_modules(self, model: str, config_hash: str) -> KnownModules:
        found = self.models.get(model)
        return found.known_modules if found and found.is_deploy_of(config_hash) else KnownModules()

    async def load(self, model: str, adapter: Adapter, in_place: bool) -> Refusal | None:
        if model not in self.models:
            return _NO_SUCH_MODEL
        return await self.models[model].load(adapter, in_place, _TakenNames(self.models, model))

    async def unload(self, model: str, name: str) -> Refusal | None:
        return await self.models[model].unload(name) if model in self.models else _NO_SUCH_MODEL
