"""The models that one Gateway serves, and how a name finds its model."""

import argparse
import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from fastapi import FastAPI

from cluster.stream import TokenSource
from deployments.controller.adapters.service import Adapter, LiveAdapters
from deployments.engine.lora import live_adapter_of
from deployments.gateway.adapters import AdapterTable
from deployments.gateway.all_ranks import AllRanks
from deployments.gateway.early_exit.live_loop import LiveLoop
from deployments.gateway.openai.front_end import FrontEnd
from deployments.gateway.openai.unfinished_thinking import ThinkingMarkers
from deployments.gateway.openai.usage import UsageReporter
from deployments.gateway.spec import ModelSpec

State = Literal["ready", "loading", "failed"]


@dataclass(eq=False)
class ModelApp:
    """vLLM's app for one model, and our parts of it. It is built from an engine's config."""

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
    app: ModelApp | None = None
    failure: str = ""
    """Why this Gateway could not build `app`."""
    is_settled: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once there is an `app` or a `failure`."""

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
    def adapter_names(self) -> list[str]:
        return self.adapters.names

    @property
    def state(self) -> State:
        if self.app and self.ranks.decode.can_generate:
            return "ready"
        return "failed" if self.failure else "loading"


class Catalog:
    """A model that a redeploy changes serves as it was, while it can, until the new one does."""

    def __init__(self) -> None:
        self.wanted: dict[str, Model] = {}
        """By name, in the order of the settings."""
        self.outgoing: dict[str, Model] = {}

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

    def find(self, name: object) -> Model | None:
        """The model that has this served name, or else an adapter of this name."""
        for model in self:
            if name in model.served_names:
                return model
        return next((model for model in self if name in model.adapter_names), None)

    async def serve_adapters(self, model: str, live: LiveAdapters) -> set[Adapter]:
        """Implements `AdapterGateway`."""
        in_use: set[Adapter | None] = set()
        for each in filter(None, (self.wanted.get(model), self.outgoing.get(model))):
            each.adapters.follow(live)
            if each.app and each.adapters.setup.base == live.base:
                states = each.app.front_end.output_processor.request_states.values()
                in_use.update(map(live_adapter_of, {state.lora_request for state in states}))
        return set(filter(None, in_use))
