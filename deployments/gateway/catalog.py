"""The models that one Gateway serves, and how a name finds its model."""

import argparse
import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from fastapi import FastAPI

from cluster.stream import GenerationFailed, TokenSource
from deployments.controller.adapters.service import Adapter, LiveAdapters
from deployments.engine.lora import live_adapter_of
from deployments.gateway.adapters import AdapterTable
from deployments.gateway.all_ranks import AllRanks
from deployments.gateway.availability import Availability, ReportNeed, State
from deployments.gateway.early_exit.live_loop import LiveLoop
from deployments.gateway.openai.front_end import FrontEnd
from deployments.gateway.openai.unfinished_thinking import ThinkingMarkers
from deployments.gateway.openai.usage import UsageReporter
from deployments.gateway.spec import ModelSpec

_SHORTEST_WAIT_S = 1
"""Even a request that may not wait must get as far as waking its model."""


@dataclass(eq=False)
class ModelApp:
    """vLLM's app for one model, and our parts of it. It is built from an engine's config."""

    served_name: str
    api: FastAPI
    front_end: FrontEnd
    loop: LiveLoop
    usage: UsageReporter
    markers: ThinkingMarkers | None
    can_chat: bool
    open_requests: int = 0


@dataclass(eq=False)
class Model:
    spec: ModelSpec
    args: argparse.Namespace
    ranks: AllRanks
    source: TokenSource
    report_need: ReportNeed | None = None
    app: ModelApp | None = None
    failure: str = ""
    """Why this Gateway could not build `app`."""
    is_settled: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once there is an `app` or a `failure`."""
    lacks_config: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once it is clear that `app` can be built only after an engine has started."""
    engines: Availability = field(init=False)

    def __post_init__(self) -> None:
        self.engines = Availability(self.spec, self.ranks.decode, self.report_need)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def served_names(self) -> list[str]:
        return self.args.served_model_name or [self.args.model]

    @cached_property
    def adapters(self) -> AdapterTable:
        return AdapterTable(self.args)

    @property
    def state(self) -> State:
        if self.failure:
            return "failed"
        state = self.engines.state
        return "loading" if state == "ready" and self.app is None else state

    @property
    def can_be_built(self) -> bool:
        """Whether `app` is a matter of seconds, as no engine has to start for it."""
        may_be_kept = self.spec.may_sleep and not self.lacks_config.is_set()
        return self.ranks.decode.can_generate or may_be_kept

    async def wait_for_app(self) -> None:
        """For a model that may sleep. It is woken only if its config was not kept."""
        waits = [asyncio.create_task(each.wait()) for each in (self.is_settled, self.lacks_config)]
        limit_s = max(self.spec.routing.failover_wait_s, _SHORTEST_WAIT_S)
        try:
            async with asyncio.timeout(limit_s):
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                if not self.is_settled.is_set():
                    with self.engines.in_use():
                        await self.engines.wake()
                        await self.is_settled.wait()
        except TimeoutError:
            raise self.engines.time_is_up() from None
        finally:
            for each in waits:
                each.cancel()
        if self.app is None:
            why = self.engines.refusal() or self.engines.why_not(self.state)
            raise GenerationFailed(why)


class Catalog:
    """A model that a redeploy changes serves as it was, while it can, until the new one does."""

    def __init__(self) -> None:
        self.wanted: dict[str, Model] = {}
        """By name, in the order of the settings."""
        self.outgoing: dict[str, Model] = {}
        self.retiring: set[Model] = set()
        """These take no more requests, and still have some open."""
        self.has_tenants = False

    def __iter__(self) -> Iterator[Model]:
        for name, wanted in self.wanted.items():
            old = self.outgoing.get(name)
            yield old if old and old.state == "ready" else wanted

    @property
    def only(self) -> Model | None:
        """The model of a server that has no `models` section."""
        return self.wanted.get("")

    def apps(self) -> list[ModelApp]:
        return [model.app for model in self if model.app]

    def find_for_anyone(self, name: object) -> Model | None:
        """For routes that need no key. They confirm to a tenant no name that `/metrics` lacks."""
        if self.only:
            return self.only
        if self.has_tenants:
            return next((model for model in self if model.name == name), None)
        return self.find(name)

    def find(self, name: object) -> Model | None:
        """The model that has this served name, or else an adapter of this name."""
        for model in self:
            if name in model.served_names:
                return model
        return next((model for model in self if name in model.adapters.names), None)

    async def serve_adapters(self, model: str, live: LiveAdapters) -> set[Adapter]:
        """Implements `AdapterGateway`."""
        in_use: set[Adapter | None] = set()
        versions = *self.wanted.values(), *self.outgoing.values(), *self.retiring
        for each in (version for version in versions if version.name == model):
            each.adapters.follow(live)
            if each.app and each.adapters.setup.base == live.base:
                states = each.app.front_end.output_processor.request_states.values()
                in_use.update(map(live_adapter_of, {state.lora_request for state in states}))
        return set(filter(None, in_use))
