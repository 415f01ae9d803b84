"""The adapters that this Gateway gives to one model's new requests."""

import argparse

from vllm.lora.request import LoRARequest

from deployments.controller.adapters.service import AdapterSetup, LiveAdapters
from deployments.engine.lora import LiveLoRARequest


class AdapterTable:
    """It needs no app, so a model that is asleep or loading still has its adapters' names."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.live = LiveAdapters()
        self.setup = AdapterSetup.of(args)
        self._served: dict[str, LoRARequest] | None = None
        self._from_start: dict[str, LoRARequest] = {}

    @property
    def names(self) -> list[str]:
        if self._served is not None:
            return list(self._served)
        from_start = (name for name in self.setup.modules if name not in self.live.hidden)
        return [*from_start, *self.live.loaded]

    def fill(self, served: dict[str, LoRARequest]) -> None:
        """Keep `served` up to date. It is vLLM's own table, which a request reads as it begins."""
        self._served, self._from_start = served, dict(served)
        self._apply(LiveAdapters())

    def follow(self, live: LiveAdapters) -> None:
        """During a redeploy, the Controller may speak of another base model than ours."""
        if live.version > self.live.version and live.base == self.setup.base:
            before, self.live = self.live, live
            self._apply(before)

    def _apply(self, before: LiveAdapters) -> None:
        if (served := self._served) is None:
            return
        for name in (*before.loaded, *self.live.hidden):
            served.pop(name, None)
        served.update((n, r) for n, r in self._from_start.items() if n not in self.live.hidden)
        served.update((n, LiveLoRARequest.of(each)) for n, each in self.live.loaded.items())
