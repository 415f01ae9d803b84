"""Stands in for the kernels: Triton's, vLLM's own and DeepEP's. NCCL gives way to Gloo."""

import gc
import io
import os
import sys
from functools import cache, partial

import torch
import torch.distributed as dist

from tests.ubatch.gpu.host import deep_ep
from tests.ubatch.gpu.host.launcher import serialize

from . import cuda, memory

_libraries = []


@cache
def install():
    """Call before anything else imports vLLM."""
    os.environ |= {"VLLM_DISABLE_PYNCCL": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    for compiler in ("flashinfer", "vllm.third_party.deep_gemm"):
        sys.modules[compiler] = None  # These build or download their kernels on first use.
    torch.compiler.set_stance("force_eager")
    cuda.install()
    _replace_triton()
    _replace_deep_ep()
    _keep_python_operators()

    from vllm.platforms import current_platform

    assert current_platform.is_cuda(), "vLLM did not find the pretended GPUs"
    type(current_platform).dist_backend = "gloo"
    _replace_vllm_kernels()
    memory.install()
    gc.collect = lambda *args: 0  # vLLM calls it often, and each call takes a second.


def _replace_triton():
    import triton
    from triton.backends import backends
    from triton.runtime import autotuner

    backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    triton.JITFunction.run = autotuner.Autotuner.run = lambda *args, **kwargs: None


def _keep_python_operators():
    """vLLM registers its MoE and attention layers as operators for CUDA tensors."""
    register = torch.library.Library.impl

    def register_for_host(library, name, function, dispatch_key="", **kwargs):
        if dispatch_key == "CUDA" and library.ns.startswith("vllm"):
            function, dispatch_key = cuda.with_host_tensors(function), "CPU"
        register(library, name, function, dispatch_key, **kwargs)

    torch.library.Library.impl = register_for_host


def _replace_vllm_kernels():
    """Most of them write into their arguments, so doing nothing leaves the right shapes."""
    import vllm.vllm_flash_attn  # noqa: F401
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    verify = rejection_sampler.rejection_sample

    def reject_every_draft(*args, **kwargs):
        tokens, counts = verify(*args, **kwargs)
        return tokens, counts.fill_(1)

    rejection_sampler.rejection_sample = reject_every_draft
    gpu_worker.kernel_warmup = lambda worker: None  # It only compiles and tunes them.

    for schema in torch._C._jit_get_all_schemas():
        namespace, name = schema.name.split("::")
        if namespace in ("_C", "_moe_C", "_C_cache_ops") and not schema.returns:
            _implement(namespace, name, lambda *args, **kwargs: None)
    for name in ("awq_marlin_repack", "gptq_marlin_repack", "marlin_gemm"):
        _implement("_C", name, partial(_zeros, getattr(torch.ops._C, name)))
    _implement("_moe_C", "moe_wna16_marlin_gemm", lambda tokens, out, *args: out)
    _implement("_C", "get_cuda_view_from_cpu_tensor", lambda tensor: tensor.view(tensor.shape))
    _implement("_moe_C", "grouped_topk", _route)
    torch.ops._vllm_fa3_C.fwd = _attend
    torch.ops._vllm_fa3_C.get_scheduler_metadata = lambda *args: torch.zeros(1, dtype=torch.int32)


def _zeros(operator, *args):
    """vLLM tells the compiler the shape of an operator's result, and so tells us."""
    shaped = operator(*(arg.to("meta") if torch.is_tensor(arg) else arg for arg in args))
    return torch.zeros_like(shaped, device="cpu")


def _route(scores, groups, top_groups, top_k, *args):
    weights, experts = scores.float().topk(top_k)
    return weights, experts.int()


def _attend(q, k, v, k_new, v_new, q_v, out, *args):
    tokens, heads, _ = q.shape
    out = q.new_zeros(tokens, heads, v.shape[-1]) if out is None else out
    return out, torch.zeros(heads, tokens), None, None


def _implement(namespace, name, function):
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    _libraries[-1].impl(name, function, "CPU")


class _GlooLink:
    def __init__(self, group):
        self.rank, self.size, self._group = group.rank(), group.size(), group

    def send(self, parts):
        from_each_rank = [None] * self.size
        dist.all_gather_object(from_each_rank, list(map(serialize, parts)), self._group)
        return lambda: [torch.load(io.BytesIO(sent[self.rank])) for sent in from_each_rank]


class _Buffer(deep_ep.Buffer):
    get_low_latency_rdma_size_hint = staticmethod(lambda **sizes: 0)
    set_num_sms = destroy = staticmethod(lambda *args: None)

    def __init__(self, group, **sizes):
        super().__init__(_GlooLink(group))

    def dispatch(self, *args, **kwargs):
        cuda.wait_for_the_gpu()  # High throughput's CPU waits to learn how many tokens are coming.
        return super().dispatch(*args, **kwargs)


def _replace_deep_ep():
    deep_ep.Buffer = _Buffer
    deep_ep.current_stream = torch.cuda.current_stream
    sys.modules["deep_ep"] = deep_ep
