"""A decode rank's streams, with long prompts computed by a prefill group.

This runs on the decode rank, which alone knows what it has cached. So early exit, votes and
failover never see a transfer, and whatever they send later finds the prompt here. The rank's
scheduler says when a prompt may leave: see `scheduler_plugin/patches/long_prompts.py`.
"""

import asyncio
import logging
import math
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import msgspec

from cluster.routing.prefill_choice import PrefillChoice, Side, Work
from cluster.services import EngineService
from cluster.stream import (
    EC_TRANSFER,
    KV_TRANSFER,
    Deliver,
    Delta,
    GenerationFailed,
    GenerationRequest,
    TokenSource,
)
from cluster.transport.rpc import PeerLost
from scheduler_plugin.hints import NOT_CACHED, Lane

logger = logging.getLogger("ray.serve")

Where = Literal["remote", "local", "recomputed"]

NOT_THE_CLIENTS = "cannot be given, as this server has prefill groups and moves KV blocks itself"


class DecodeCore(TokenSource, Protocol):
    async def abort(self, request_id: str) -> None:
        """Tell the scheduler that a request which it handed back will not return."""


class PrefillRanks(Protocol):
    """What this needs of an `EnginePool`."""

    @property
    def can_generate(self) -> bool: ...

    def offer(self, request: GenerationRequest) -> tuple[str, Work] | None: ...

    async def generate_once(self, request: GenerationRequest, deliver: Deliver) -> None: ...

    def tell(self, engine: str, method: Any, /, *args: Any) -> None: ...


@dataclass(eq=False)
class _LongPrompt:
    """A request from the time that it is handed back until its first token."""

    request: GenerationRequest
    cached: int
    """How much of it the decode rank has."""
    events: list[Any] | None
    """When it joined the decode rank's queue, if the core keeps statistics."""
    where: Where = "local"
    """`remote` from the time that it leaves, unless that fails."""
    prefilled: Delta | None = None
    release: Callable[[], None] = lambda: None
    is_over: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def uncached(self) -> int:
        return len(self.request.core.prompt_token_ids) - self.cached


class RemotePrefill:
    """If anything fails on the way, the decode rank computes the prompt itself."""

    def __init__(self, core: DecodeCore, ranks: PrefillRanks, min_tokens: int) -> None:
        self.ranks, self.min_tokens = ranks, min_tokens
        self.counts: Counter[Where] = Counter()
        self.while_away: Callable[[str], AbstractContextManager[object]] = nullcontext
        """Wraps each wait of a request, given by its id, outside the core's queue."""
        self._core = core
        self._choice = PrefillChoice()
        self._prompts: set[_LongPrompt] = set()

    async def generate(self, request: GenerationRequest, deliver: Deliver) -> None:
        if (request.core.sampling_params.extra_args or {}).get(KV_TRANSFER):
            raise GenerationFailed(f"{KV_TRANSFER} {NOT_THE_CLIENTS}.", "invalid")
        if not self._may_leave(request):
            self.counts["local"] += request.lane is Lane.NORMAL
            return await self._core.generate(request, deliver)
        try:
            prompt = await self._run_if_cached(request, deliver)
            if prompt and prompt.events:
                deliver = _as_queued_since(prompt.events[0].timestamp, deliver)
            if prompt and (twin := self._twin_of(request)):
                with self.while_away(request.id):
                    await twin.is_over.wait()
                prompt = await self._run_if_cached(request, deliver)
            if prompt:
                await self._run_long(prompt, deliver)
        except BaseException:
            await self._core.abort(request.id)
            raise

    def _may_leave(self, request: GenerationRequest) -> bool:
        """A prompt that may crash engines stays, and so does one that is scored token by token."""
        core, params = request.core, request.core.sampling_params
        return (
            request.lane is Lane.NORMAL
            and len(core.prompt_token_ids or ()) >= self.min_tokens
            and self.ranks.can_generate
            and not (request.on_trial or params.skip_reading_prefix_cache)
            and params.prompt_logprobs is None
            and params.prompt_logprob_token_ids is None
            and core.prompt_embeds is None
            and EC_TRANSFER not in (params.extra_args or {})
        )

    async def _run_if_cached(
        self, request: GenerationRequest, deliver: Deliver
    ) -> _LongPrompt | None:
        """Run `request` to its end, unless the scheduler hands it back."""
        handed_back, has_started = None, False

        def receive(delta: Delta) -> None:
            nonlocal handed_back, has_started
            if not has_started:
                if (output := delta.output).stop_reason == NOT_CACHED:
                    cached = output.prefill_stats.num_cached_tokens
                    handed_back = _LongPrompt(request, cached, output.events)
                    return
                has_started = True
                self.counts["local"] += 1
            deliver(delta)

        await self._core.generate(replace(request, max_prefill=self.min_tokens - 1), receive)
        return handed_back

    def _twin_of(self, request: GenerationRequest) -> _LongPrompt | None:
        """A prompt on its way that will leave little of this one uncached, as its choices do."""
        tokens = request.core.prompt_token_ids
        needed = max(len(tokens) - self.min_tokens + 1, len(tokens) // 2)
        start, scope = tokens[:needed], _cache_scope(request)
        for each in self._prompts:
            other = each.request
            may_wait = _cache_scope(other) == scope and not _is_more_urgent(request, other)
            if may_wait and other.core.prompt_token_ids[:needed] == start:
                return each
        return None

    async def _run_long(self, prompt: _LongPrompt, deliver: Deliver) -> None:
        def receive(delta: Delta) -> None:
            if prompt in self._prompts:
                self._note_first_token(prompt, delta)
                self._forget(prompt)
            deliver(delta)

        self._prompts.add(prompt)
        try:
            with self.while_away(prompt.request.id):
                await self._prefill_remotely(prompt)
            request = prompt.request
            if prompt.prefilled:
                request = _with_transfer(request, prompt.prefilled.output.kv_transfer_params)
            # From here on the core may be reading the blocks, and tells their owner if it aborts.
            await self._core.generate(request, receive)
        finally:
            self._forget(prompt)

    async def _prefill_remotely(self, prompt: _LongPrompt) -> None:
        request = _only_the_prompt(prompt.request)
        if (offer := self.ranks.offer(request)) is None:
            return
        engine, work = offer
        # Background work has no reason to hurry, and must not slow the rank's streams.
        is_patient = request.is_background
        if not (is_patient or self._choice.prefers_remote(work, self._local_work(prompt))):
            return
        prompt.where, replies = "remote", list[Delta]()
        prompt.release = lambda: self.ranks.tell(engine, EngineService.release_prefill, request.id)
        try:
            async with asyncio.timeout(None if is_patient else self._choice.patience_s(work)):
                await self.ranks.generate_once(replace(request, engine=engine), replies.append)
            if (output := replies[-1].output).kv_transfer_params:
                prompt.prefilled = replies[-1]
                self._learn("remote", replies[-1])
            else:
                _warn_of_recomputing(f"its prefill ended with {output.finish_reason}")
        except (PeerLost, GenerationFailed, TimeoutError) as error:
            _warn_of_recomputing(f"its prefill failed with {error!r}")
        finally:
            if not prompt.prefilled:
                prompt.where = "recomputed"
                prompt.release()  # Its reply may be on the way.

    def _local_work(self, prompt: _LongPrompt) -> Work:
        here = (each for each in self._prompts - {prompt} if each.where != "remote")
        ahead = sum(each.uncached for each in here if not each.request.is_background)
        return Work(ahead, prompt.uncached)

    def _note_first_token(self, prompt: _LongPrompt, first: Delta) -> None:
        if (stats := first.output.prefill_stats) is None:  # The core refused it.
            return
        self._learn("local", first)
        if prompt.prefilled and stats.num_external_cached_tokens:
            _report_as_one_engine(first.output, prompt.prefilled.output)
        elif prompt.prefilled and stats.num_computed_tokens >= self.min_tokens:
            _warn_of_recomputing("its blocks could not be read")
            prompt.where = "recomputed"
            prompt.release()
        self.counts[prompt.where] += 1

    def _learn(self, side: Side, first: Delta) -> None:
        if first.output.prefill_stats.num_computed_tokens >= self.min_tokens:
            self._choice.learn(side, first)

    def _forget(self, prompt: _LongPrompt) -> None:
        self._prompts.discard(prompt)
        prompt.is_over.set()


def _warn_of_recomputing(cause: str) -> None:
    logger.warning("The decode rank computes a long prompt itself, because %s.", cause)


def _cache_scope(request: GenerationRequest) -> tuple[object, ...]:
    """What two prompts must have in common, beside their tokens, for one to wait for the other."""
    core = request.core
    media = [feature.identifier for feature in core.mm_features or ()]
    return request.account, core.cache_salt, core.lora_request, media


def _is_more_urgent(request: GenerationRequest, other: GenerationRequest) -> bool:
    """If so, a policy may keep `other` in the queue long after it would have admitted `request`."""
    ours, theirs = (math.inf if r.deadline is None else r.deadline for r in (request, other))
    return request.core.priority < other.core.priority or ours < theirs


def _only_the_prompt(request: GenerationRequest) -> GenerationRequest:
    """The request for a prefill rank. Its one token is dropped, so it needs no grammar."""
    params = request.core.sampling_params
    core = msgspec.structs.replace(
        request.core,
        # NIXL joins ids with commas, and a client chooses part of its request's.
        request_id=f"prefill-{uuid.uuid4().hex}",
        sampling_params=type(params)(max_tokens=1, temperature=0, extra_args=params.extra_args),
        data_parallel_rank=None,
    )
    prompt = replace(request, core=core, engine=None, parent=None, failover=None, adaptive=None)
    return _with_transfer(replace(prompt, keys=None, cached_tokens=0), {"do_remote_decode": True})


def _with_transfer(request: GenerationRequest, transfer: dict[str, Any]) -> GenerationRequest:
    params = copy(request.core.sampling_params)
    params.extra_args = {**(params.extra_args or {}), KV_TRANSFER: transfer}
    return replace(request, core=msgspec.structs.replace(request.core, sampling_params=params))


def _as_queued_since(timestamp: float, deliver: Deliver) -> Deliver:
    """The core takes a prompt that is back for a new one, though it may have queued for minutes."""

    def receive(delta: Delta) -> None:
        if delta.output.prefill_stats and delta.output.events:
            delta.output.events[0].timestamp = timestamp
        deliver(delta)

    return receive


def _report_as_one_engine(first: Any, prefilled: Any) -> None:
    """Change the decode core's first output, which calls all that it has read a cache hit."""
    stats, remote = first.prefill_stats, prefilled.prefill_stats
    cached = max(stats.num_local_cached_tokens, remote.num_cached_tokens)
    stats.set(stats.num_prompt_tokens, cached, 0)
    stats.finalize(remote.num_cached_tokens + remote.num_cache_creation_tokens)
    if first.events and prefilled.events:  # Its prefill began when the other rank scheduled it.
        first.events = [*prefilled.events, *first.events[1:]]
