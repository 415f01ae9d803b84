"""The contract tests mean something only if the stand-in punishes what DeepEP forbids."""

import queue

import pytest
import torch

from tests.ubatch.gpu.host import streams
from tests.ubatch.gpu.host.deep_ep import Buffer, RuleBroken
from tests.ubatch.gpu.host.launcher import Link

X = torch.arange(256.0).reshape(2, 128).bfloat16()
EXPERTS, WEIGHTS = torch.tensor([[0], [1]]), torch.ones(2, 1)


@pytest.fixture
def buffer():
    return Buffer(Link(0, [queue.Queue()]))


def low_latency_dispatch(buffer, experts=EXPERTS):
    x, _, handle, _, hook = buffer.low_latency_dispatch(X, experts, 2, 2, False, True)
    return x, handle, hook


def low_latency_combine(buffer, x, handle):
    out, _, hook = buffer.low_latency_combine(
        x, EXPERTS, WEIGHTS, handle, True, torch.empty_like(X)
    )
    return out, hook


def dispatch(buffer, async_finish, tokens=2):
    _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(EXPERTS[:tokens], 2)
    x, *_, handle, event = buffer.dispatch(
        X[:tokens], in_rank, per_expert, EXPERTS[:tokens], WEIGHTS[:tokens], async_finish
    )
    return x, handle, event


def test_low_latency_data_is_not_valid_before_its_hook(buffer):
    x, handle, hook = low_latency_dispatch(buffer)
    assert x.isnan().all()
    hook()
    out, hook = low_latency_combine(buffer, x, handle)
    assert out.isnan().all()
    hook()
    assert torch.equal(out, X)


def test_high_throughput_data_is_not_valid_before_its_event(buffer):
    x, handle, event = dispatch(buffer, async_finish=True)
    assert x.isnan().all()
    event.current_stream_wait()
    out, _, event = buffer.combine(x, handle, async_finish=True)
    assert out.isnan().all()
    event.current_stream_wait()
    assert torch.equal(out, X)


def test_data_from_another_stream_is_not_valid_before_compute_waits_for_it(buffer):
    comm, too_early, done = streams.Stream(), streams.Event(), streams.Event()
    too_early.record(comm)
    with streams.use_stream(comm):
        x, _, _ = dispatch(buffer, async_finish=False)
    done.record(comm)
    streams.COMPUTE.wait_event(too_early)
    assert x.isnan().all()
    streams.COMPUTE.wait_event(done)
    assert torch.equal(x, X)


def test_low_latency_has_two_buffers(buffer):
    low_latency_dispatch(buffer)
    low_latency_dispatch(buffer)
    with pytest.raises(RuleBroken, match="two buffers"):
        low_latency_dispatch(buffer)


def test_a_combine_may_not_overtake_its_dispatch(buffer):
    x, handle, _ = low_latency_dispatch(buffer)
    with pytest.raises(RuleBroken, match="not been received"):
        low_latency_combine(buffer, x, handle)


def test_a_low_latency_handle_belongs_to_its_dispatch(buffer):
    x, handle, hook = low_latency_dispatch(buffer, EXPERTS.flip(0))
    hook()
    with pytest.raises(RuleBroken, match="other tokens"):
        low_latency_combine(buffer, x, handle)


def test_a_high_throughput_handle_belongs_to_its_dispatch(buffer):
    x, handle, _ = dispatch(buffer, async_finish=False)
    _, other, _ = dispatch(buffer, async_finish=False, tokens=1)
    with pytest.raises(RuleBroken, match="brought 1 tokens, not 2"):
        buffer.combine(x, other, async_finish=False)
    buffer.combine(x, handle, async_finish=False)
    with pytest.raises(RuleBroken, match="already"):
        buffer.combine(x, handle, async_finish=False)
