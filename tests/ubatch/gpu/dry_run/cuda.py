"""Stands in for torch's CUDA calls. Tensors meant for a GPU live in host memory."""

import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from tests.ubatch.gpu.host import streams

MEMORY = 4 * 2**30
CPU = torch.device("cpu")

gpus_used = set()
"""The index of each GPU on which this process has put a tensor."""

# No kernel will fill an empty tensor, and what it held might be used as an index.
_INSTEAD = {
    torch.empty: torch.zeros,
    torch.empty_like: torch.zeros_like,
    torch.Tensor.new_empty: torch.Tensor.new_zeros,
    # A CPU is slow at these in 16 bits.
    torch.nn.functional.linear: lambda x, weight, bias=None: x.new_zeros(
        *x.shape[:-1], len(weight)
    ),
    torch.bmm: lambda a, b, out=None: a.new_zeros(*a.shape[:2], b.shape[2]),
}
_thread = threading.local()
_capturing = threading.Event()


def install():
    _replace_tensors()
    _replace_devices()
    _replace_streams()
    _replace_memory()


def wait_for_the_gpu(*args):
    if _capturing.is_set():
        raise RuntimeError("the CPU waited for the GPU while a graph was being captured")


def _current_device():
    return getattr(_thread, "device", 0)  # As in CUDA, each thread starts on the first GPU.


def _set_device(device):
    _thread.device = device if isinstance(device, int) else torch.device(device).index


def _on_host(value):
    if isinstance(value, torch.device | str) and str(value).partition(":")[0] == "cuda":
        index = str(value).partition(":")[2]
        gpus_used.add(int(index) if index else _current_device())
        return CPU
    return value


class _HostTensors(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is not torch.device:
            args = map(_on_host, args)
            if "device" in kwargs:
                device = kwargs["device"]
                kwargs["device"] = _on_host(f"cuda:{device}" if type(device) is int else device)
        kwargs.pop("pin_memory", None)
        return _INSTEAD.get(function, function)(*args, **kwargs)


def with_host_tensors(function):
    """torch's modes reach neither a new thread nor the inside of an operator."""

    def call(*args, **kwargs):
        with _HostTensors():
            return function(*args, **kwargs)

    return call


def _replace_tensors():
    make_context = DeviceContext.__init__
    _HostTensors().__enter__()
    threading.Thread._bootstrap_inner = with_host_tensors(threading.Thread._bootstrap_inner)
    DeviceContext.__init__ = lambda context, device: make_context(context, _on_host(device))
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.is_pinned = lambda tensor: True
    torch.Tensor.is_cuda = True
    torch.Tensor.record_stream = _nothing


def _replace_devices():
    properties = SimpleNamespace(
        name="NVIDIA H100",
        major=9,
        minor=0,
        total_memory=MEMORY,
        multi_processor_count=132,
        is_integrated=False,
    )
    torch.cuda.set_device = torch.accelerator.set_device_index = _set_device
    torch.cuda.current_device = torch.accelerator.current_device_index = _current_device
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.current_blas_handle = _nothing
    torch.accelerator.device_index = lambda index: nullcontext()


class Stream(streams.Stream):
    def wait_stream(self, stream):
        for delivery in stream.deliveries:
            self.deliver(delivery)

    def deliver(self, delivery):
        delivery()  # `host` tests when data arrives.

    synchronize = is_capturing = __enter__ = __exit__ = lambda *args: None


class Event:
    __init__ = record = wait = synchronize = lambda *args, **kwargs: None
    deliveries = ()

    def query(self):
        return True

    def elapsed_time(self, end):
        return 0


class Graph:
    replays = 0

    def replay(self):
        self.replays += 1

    def reset(self):
        pass


def _replace_streams():
    default = Stream()

    def current_stream(device=None):
        return getattr(_thread, "stream", default)

    @contextmanager
    def use_stream(stream):
        before = current_stream()
        torch.cuda.set_stream(stream or before)  # vLLM wraps this, to track the stream.
        try:
            yield
        finally:
            torch.cuda.set_stream(before)

    @contextmanager
    def capture(graph, pool=None, stream=None, **_):
        _capturing.set()
        try:
            with use_stream(stream):
                yield
        finally:
            _capturing.clear()

    torch.Event = torch.cuda.Event = Event
    torch.Stream = torch.cuda.Stream = Stream
    torch.cuda.current_stream = torch.accelerator.current_stream = current_stream
    torch.cuda.set_stream = lambda stream: setattr(_thread, "stream", stream)
    torch.accelerator.set_stream = torch.cuda.set_stream
    torch.cuda.stream = use_stream
    torch.cuda.synchronize = torch.accelerator.synchronize = wait_for_the_gpu
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph = capture
    torch.cuda.graph_pool_handle = lambda: (0, 1)
    torch.cuda.is_current_stream_capturing = _capturing.is_set


def _replace_memory():
    for module in (torch.cuda, torch.accelerator):
        module.empty_cache, module.reset_peak_memory_stats = wait_for_the_gpu, _nothing
        module.memory_reserved = module.memory_allocated = lambda device=None: 0
        module.max_memory_allocated = lambda device=None: 0
        module.memory_stats = lambda device=None: {}
    torch.cuda.mem_get_info = torch.accelerator.get_memory_info = lambda device=None: (MEMORY,) * 2
    torch.cuda.set_per_process_memory_fraction = _nothing
    torch.cuda.memory.get_allocator_backend = lambda: "none"


def _nothing(*args, **kwargs):
    pass
