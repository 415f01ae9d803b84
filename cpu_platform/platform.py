"""The hooks through which vLLM asks what this host can do.

vLLM loads this module in the middle of its own import, so the hooks import what they need.
"""

from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.platforms.cpu import CpuPlatform

from cpu_platform.patches.false_warnings import drop_false_warnings

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class TorchCpuPlatform(CpuPlatform):
    """vLLM's CPU platform, without the compiled kernels that the official wheel lacks."""

    def __init__(self) -> None:
        super().__init__()
        drop_false_warnings()

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # Only `dtype=auto` reads this. Half precision is emulated, slowly, on most CPUs.
        return [torch.float32]

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """There are none to import."""

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """NIXL would pin the worker to the last core of each of these."""
        return []

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    @classmethod
    def get_current_memory_usage(cls, device: object = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        # vLLM derives many settings between this hook and the next, so ours go in first.
        cls.check_and_update_config(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from cpu_platform.defaults import apply_defaults
        from cpu_platform.refusals import refuse_unsupported_settings

        refuse_unsupported_settings(vllm_config)
        apply_defaults(vllm_config)

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Our attention takes any block size, so the configured one stands."""

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: object, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        return "cpu_platform.attention.backend.TorchAttentionBackend"

    @classmethod
    def validate_request(cls, processed_inputs: object, params: Any) -> None:
        from cpu_platform.refusals import refuse_unsupported_request

        refuse_unsupported_request(params)
