"""A stand-in for `deep_ep` that moves real tensors between ranks and enforces DeepEP's rules.

- A handle belongs to its dispatch: it serves one combine, of the same tokens, on every rank.
- Data is not valid before its hook or event: until then it reads as NaN.
- Low latency has two buffers: a transfer holds one from its launch until its hook has run.
"""

from dataclasses import dataclass
from functools import cache

import torch

from .streams import current_stream

FP8 = torch.float8_e4m3fn
FP8_BLOCK = 128


class RuleBroken(Exception):
    """On GPUs, this would have been a hang or wrong numbers."""


class Config:
    pass


class EventOverlap:
    def __init__(self, delivery=None):
        self.event = delivery

    def current_stream_wait(self):
        current_stream().deliver(self.event)


@dataclass
class Handle:
    dispatch: int
    topk_idx: torch.Tensor
    sources: list | None = None
    """Which of each sender's tokens arrived, once they have."""
    spent: bool = False


def quantize(x):
    """FP8 values, and a scale for each block of a row."""
    blocks = x.float().unflatten(-1, (-1, FP8_BLOCK))
    scales = blocks.abs().amax(-1).clamp(min=1e-4) / torch.finfo(FP8).max
    return (blocks / scales[..., None]).flatten(-2).to(FP8), scales


def dequantize(values, scales):
    return values.float() * scales.repeat_interleave(FP8_BLOCK, -1)


class Buffer:
    def __init__(self, link):
        self._link = link
        self._dispatches = 0
        self._launches = 0
        self._held = [False, False]
        self.most_in_flight = 0
        self.dispatched = []
        """The token count and dtype on the wire of each dispatch."""

    capture = staticmethod(EventOverlap)
    get_dispatch_config = get_combine_config = staticmethod(lambda num_ranks: Config())

    # High throughput: a token goes once to each rank that has any of its experts.

    def get_dispatch_layout(self, topk_idx, num_experts, **stream_options):
        owners = topk_idx // (num_experts // self._link.size)
        in_rank = torch.stack([(owners == rank).any(1) for rank in range(self._link.size)], 1)
        per_expert = torch.bincount(topk_idx[topk_idx >= 0], minlength=num_experts)
        return in_rank.sum(0), None, per_expert, in_rank, EventOverlap()

    def dispatch(
        self, x, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights, async_finish, **_
    ):
        payload = x if isinstance(x, tuple) else (x,)
        handle = self._new_handle(payload, topk_idx)
        tokens = [wanted.nonzero()[:, 0] for wanted in is_token_in_rank.T]
        # The real kernel also blocks the CPU until it knows how many tokens are coming.
        arrived = self._link.send(
            [(rows, *_rows(rows, topk_idx, topk_weights, *payload)) for rows in tokens]
        )()
        handle.sources, *columns = zip(*arrived, strict=True)
        experts, weights, *payload = (torch.cat(column) for column in columns)

        num_local = len(num_tokens_per_expert) // self._link.size
        experts -= self._link.rank * num_local
        is_local = (experts >= 0) & (experts < num_local)
        counts = torch.bincount(experts[is_local], minlength=num_local).tolist()
        received = tuple(_poisoned(part.shape, part.dtype) for part in payload)

        @cache
        def delivery():
            for target, part in zip(received, payload, strict=True):
                target.copy_(part)

        if not async_finish:
            current_stream().deliver(delivery)
        return (
            received if isinstance(x, tuple) else received[0],
            experts.where(is_local, -1),
            weights * is_local,
            counts,
            handle,
            EventOverlap(delivery if async_finish else None),
        )

    def combine(self, x, handle, async_finish, **_):
        self._spend(handle)
        sizes = [len(rows) for rows in handle.sources]
        if len(x) != sum(sizes):
            raise RuleBroken(f"the handle's dispatch brought {sum(sizes)} tokens, not {len(x)}")
        parts = [part.clone() for part in x.split(sizes)]
        receive = self._send_back(handle, zip(handle.sources, parts, strict=True))
        combined = _poisoned((len(handle.topk_idx), x.shape[1]), x.dtype)

        @cache
        def delivery():
            total = torch.zeros(combined.shape)
            for rows, values in receive():
                total[rows] += values
            combined.copy_(total)

        if async_finish:
            return combined, None, EventOverlap(delivery)
        delivery()  # vLLM reads the result on the stream that asked for it.
        return combined, None, EventOverlap()

    # Low latency: a token goes once to each of its experts, into a batch of fixed size.

    def low_latency_dispatch(
        self, x, topk_idx, max_tokens, num_experts, use_fp8, return_recv_hook, **_
    ):
        if len(x) > max_tokens:
            raise RuleBroken(f"{len(x)} tokens do not fit a buffer for {max_tokens}")
        payload = quantize(x) if use_fp8 else (x,)
        handle = self._new_handle(payload, topk_idx)
        num_local = num_experts // self._link.size
        tokens = [(topk_idx == expert).any(1).nonzero()[:, 0] for expert in range(num_experts)]
        batches = [(rows, *_rows(rows, *payload)) for rows in tokens]
        receive = self._link.send(
            [batches[first : first + num_local] for first in range(0, num_experts, num_local)]
        )
        capacity = max_tokens * self._link.size
        received = tuple(_poisoned((num_local, capacity, p.shape[1]), p.dtype) for p in payload)
        counts = torch.full((num_local,), capacity, dtype=torch.int32)

        def delivery():
            handle.sources = []
            for expert, from_each_rank in enumerate(zip(*receive(), strict=True)):
                sources, *columns = zip(*from_each_rank, strict=True)
                handle.sources.append(sources)
                counts[expert] = sum(map(len, sources))
                for target, column in zip(received, columns, strict=True):
                    target[expert, : counts[expert]] = torch.cat(column)

        hook = self._launch(delivery, return_recv_hook)
        return received if use_fp8 else received[0], counts, handle, EventOverlap(), hook

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, return_recv_hook, out, **_):
        self._spend(handle)
        if not torch.equal(topk_idx, handle.topk_idx):
            raise RuleBroken("the handle belongs to a dispatch of other tokens")
        replies = [[] for _ in range(self._link.size)]
        for batch, sources in zip(x, handle.sources, strict=True):
            sizes = [len(rows) for rows in sources]
            parts = batch[: sum(sizes)].split(sizes)
            for reply, rows, values in zip(replies, sources, parts, strict=True):
                reply.append((rows, values.clone()))
        receive = self._send_back(handle, replies)
        out.fill_(torch.nan)

        def delivery():
            total = torch.zeros(out.shape)
            by_expert = (batch for reply in receive() for batch in reply)
            for expert, (rows, values) in enumerate(by_expert):
                weights = (topk_weights * (topk_idx == expert)).sum(1, keepdim=True)
                total[rows] += weights[rows] * values
            out.copy_(total)

        return out, EventOverlap(), self._launch(delivery, return_recv_hook)

    def _launch(self, delivery, return_recv_hook):
        buffer = self._launches % 2
        self._launches += 1
        if self._held[buffer]:
            raise RuleBroken("low latency has two buffers, and this one is still in flight")
        self._held[buffer] = True
        self.most_in_flight = max(self.most_in_flight, sum(self._held))

        def hook():
            delivery()
            self._held[buffer] = False

        return hook if return_recv_hook else hook()

    def _new_handle(self, payload, topk_idx):
        self._dispatches += 1
        self.dispatched.append((len(topk_idx), str(payload[0].dtype)))
        return Handle(self._dispatches, topk_idx.clone())

    def _spend(self, handle):
        if handle.sources is None:
            raise RuleBroken("the handle's dispatch has not been received")
        if handle.spent:
            raise RuleBroken("the handle has served its combine already")
        handle.spent = True

    def _send_back(self, handle, replies):
        receive = self._link.send([(handle.dispatch, reply) for reply in replies])

        def checked():
            dispatches, arrived = zip(*receive(), strict=True)
            if set(dispatches) != {handle.dispatch}:
                raise RuleBroken(f"the ranks combine different dispatches: {dispatches}")
            return arrived

        return checked


def _rows(rows, *tensors):
    return [tensor[rows] for tensor in tensors]


def _poisoned(shape, dtype):
    return torch.full(shape, torch.nan, dtype=dtype)
