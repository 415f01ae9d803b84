"""LoRA adapters as vLLM's requests name them, under ids on which all replicas agree."""

import argparse

from vllm.lora.request import LoRARequest

from deployments.controller.adapters.service import Adapter, adapter_id


class LiveLoRARequest(LoRARequest):
    """Names one version of an adapter. A rank swaps it for a request for its own copy."""

    adapter: Adapter | None = None

    @classmethod
    def of(cls, adapter: Adapter) -> "LiveLoRARequest":
        # vLLM's cache of encoder outputs tells two versions apart only by their paths.
        return cls(adapter.name, adapter.id, f"{adapter.path}@{adapter.digest}", adapter=adapter)

    @property
    def path(self) -> str:
        """What `/v1/models` shows."""
        return self.adapter.path if self.adapter else self.lora_path


def live_adapter_of(request: LoRARequest | None) -> Adapter | None:
    return request.adapter if isinstance(request, LiveLoRARequest) else None


def named_at_start(args: argparse.Namespace) -> list[LoRARequest]:
    return [
        LoRARequest(
            each.name,
            adapter_id(each.name, each.path),
            each.path,
            is_3d_lora_weight=each.is_3d_lora_weight,
        )
        for each in args.lora_modules or ()
    ]
