"""The adapters that this Gateway gives to one model's new requests."""

import argparse

from vllm.lora.request import LoRARequest

from deployments.controller.adapters.rules import overrides_for
from deployments.controller.adapters.service import AdapterSetup, LiveAdapters, Overrides
from deployments.engine.lora import LiveLoRARequest


class AdapterTable:
    """It needs no app, so a model that is asleep or loading still has its adapters' names."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.live = LiveAdapters()
        self.setup = AdapterSetup.of(args)
        self._own = Overrides()
        self._served: dict[str, LoRARequest] | None = None
        self._from_start: dict[str, LoRARequest] = {}

    @property
    def names(self) -> list[str]:
        if self._served is not None:
            return list(self._served)
        from_start = (name for name in self.setup.modules if name not in self._own.hidden)
        return [*from_start, *self._own.loaded]

    def fill(self, served: dict[str, LoRARequest]) -> None:
        """Keep `served` up to date. It is vLLM's own table, which a request reads as it begins."""
        self._served, self._from_start = served, dict(served)
        self._apply(Overrides())

    def follow(self, live: LiveAdapters) -> None:
        """Take the part of `live` that applies to this model's base and `lora_modules`.

        The Controller may not know of our deploy yet, or any more. What it says then is only
        better than nothing.
        """
        knows_of_us = any(each.is_for(self.setup) for each in live.deploys)
        if live.version > self.live.version and (knows_of_us or not self.live.version):
            before, self.live, self._own = self._own, live, overrides_for(self.setup, live)
            self._apply(before)

    def _apply(self, before: Overrides) -> None:
        if (served := self._served) is None:
            return
        for name in (*before.loaded, *self._own.hidden):
            served.pop(name, None)
        served.update((n, r) for n, r in self._from_start.items() if n not in self._own.hidden)
        served.update((n, LiveLoRARequest.of(each)) for n, each in self._own.loaded.items())
