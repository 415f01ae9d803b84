"""Make torch and vLLM take their GPU code paths on this CPU."""

import sys
from contextlib import nullcontext
from functools import cache

import torch

from . import deep_ep, streams


@cache
def install():
    """Call before anything else imports vLLM."""
    sys.modules["deep_ep"] = deep_ep
    _replace_streams()
    _replace_platform()
    _replace_kernels()


def _replace_streams():
    torch.Event = torch.cuda.Event = streams.Event
    torch.cuda.Stream = streams.Stream
    torch.cuda.stream = streams.use_stream
    torch.cuda.set_stream = streams.set_stream
    torch.cuda.current_blas_handle = lambda: None
    torch.accelerator.set_device_index = lambda index: None
    torch.accelerator.empty_cache = lambda: None
    torch.Tensor.record_stream = lambda tensor, stream: None


def _replace_platform():
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

    class Hopper(Platform):
        # Not the CPU enum: with that, the MoE kernel bypasses the workspace manager.
        _enum = PlatformEnum.OOT
        device_name = device_type = "cpu"
        capability = DeviceCapability(9, 0)
        current_stream = staticmethod(streams.current_stream)
        graph_pool_handle = object
        support_static_graph_mode = staticmethod(lambda: True)

        @classmethod
        def get_device_capability(cls, device_id=0):
            return cls.capability

        @classmethod
        def get_device_name(cls, device_id=0):
            return "Stand-in GPU"

        @classmethod
        def is_pin_memory_available(cls):
            return False

        @classmethod
        def import_kernels(cls):
            pass

        @classmethod
        def check_and_update_config(cls, vllm_config):
            if vllm_config.parallel_config.worker_cls == "auto":
                vllm_config.parallel_config.worker_cls = "vllm.v1.worker.gpu_worker.Worker"

    vllm.platforms.current_platform = Hopper()


def _replace_kernels():
    from vllm.model_executor.layers.fused_moe import utils
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu import ubatch_utils

    utils.per_token_group_quant_fp8 = lambda x, *args, **kwargs: deep_ep.quantize(x)
    ubatch_utils.create_sm_control_context = lambda parallel_config: nullcontext()
    gpu_worker.HAS_TRITON = True
    gpu_worker.Worker._maybe_get_memory_pool_context = lambda worker, tag: nullcontext()
