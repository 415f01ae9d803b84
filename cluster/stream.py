"""The one stream interface: `generate(request, deliver)` passes a request's deltas to `deliver`.

It carries token ids, not text. Text is made once, in the Gateway, so a stream that is joined from
several engine requests reads to a client like one.

A delta is handed on by a plain call, and wakes no task. So all the deltas of an engine step pass
through a replica together, and the step reaches the next replica as one message.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

import msgspec

from cluster.messages import FailoverCause, LoopOptions, LoopProgress, LoopReport
from scheduler_plugin.hints import Lane
from scheduler_plugin.shares import Account

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest

    from cluster.routing.prefixes import PromptKeys

T = TypeVar("T")

KV_TRANSFER, EC_TRANSFER = "kv_transfer_params", "ec_transfer_params"
_SENDS = ("do_remote_decode", "remote_decoder")
"""By these, vLLM's connectors know a request whose blocks another engine is going to read."""
_READS = ("do_remote_prefill", "remote_block_ids", "remote_prefiller", "remote_kv_source")


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """One choice to generate."""

    core: EngineCoreRequest
    """The rendered input, sampling params, LoRA and priority, as vLLM validated them."""
    lane: Lane = Lane.NORMAL
    deadline: float | None = None
    """When the answer is due, in seconds since the epoch."""
    engine: str | None = None
    """The id of the engine to prefer. A probe runs there or fails."""
    parent: str | None = None
    """The id of the request that this one branches off, and whose KV cache it starts from.

    A continuation also replaces it: the engine ends the parent, and hands over its slot.
    """
    max_prefill: int | None = None
    """The engine refuses it if it would have to compute more of its prompt than this."""
    adaptive: LoopOptions | None = None
    """Options for AdaptiveCompute. An EnginePool ignores them."""
    progress: LoopProgress | None = None
    """Where AdaptiveCompute resumes, if the loop began on another replica."""
    failover: FailoverCause | None = None
    """Why the request is sent again, for the engine to count."""
    on_trial: bool = False
    """Whether it may have crashed a core: see `cluster/routing/quarantine.py`."""
    trial_delay_s: float = 0
    """How long its trial leaves the group to those of likelier suspects."""
    own_prompt_length: int | None = None
    """The length of the client's prompt, if output has been added to it."""
    keys: PromptKeys | None = None
    """The hashes of its prompt, if it is routed by cache."""
    cached_tokens: int = 0
    """How much of its prompt the pool expects its rank to have."""
    model: str = ""
    """The served name of the model. An adapter is in `core`."""
    tenant: str = ""
    """Whose work this is. Probes and continuations belong to the tenant of their request."""
    weight: float = 1
    """The tenant's share of a rank, relative to those of the others that want it."""
    is_background: bool = False
    """Whether it takes only the capacity that nobody else wants: `service_tier: "flex"`."""
    choice_group: str | None = None
    """An id that the choices of one prompt share, so that they can share its prefill."""

    @property
    def id(self) -> str:
        return self.core.request_id

    @property
    def account(self) -> Account:
        return Account(self.tenant, self.is_background)

    @property
    def has_begun(self) -> bool:
        """Whether output has been added to its prompt, as after an early exit or a failover."""
        own = self.own_prompt_length
        return bool(own and len(self.core.prompt_token_ids or ()) > own)

    @property
    def new_prompt_tokens(self) -> int:
        """Roughly what there is to prefill. Probes and continuations find their prompt cached."""
        uncached = len(self.core.prompt_token_ids or ()) - self.cached_tokens
        return uncached if self.lane is Lane.NORMAL else 0

    def continued(self, request_id: str, token_ids: Sequence[int]) -> GenerationRequest:
        """The request that generates the rest, once `token_ids` have been delivered."""
        params = copy(self.core.sampling_params)
        params.max_tokens -= len(token_ids)
        params.min_tokens = max(0, params.min_tokens - len(token_ids))
        params.extra_args = params.extra_args and _without_spent_transfers(params.extra_args)
        prompt_scores = params.prompt_logprobs, params.prompt_logprob_token_ids
        if token_ids and any(each is not None for each in prompt_scores):
            # The prompt logprobs have been sent, and asking again would bypass the prefix cache.
            params.prompt_logprobs = params.prompt_logprob_token_ids = None
            params.skip_reading_prefix_cache = False
        if params.trace_decode_token_ids:
            params.trace_decode_token_ids = params.trace_decode_token_ids[len(token_ids) :]
        prompt = self.core.prompt_token_ids  # None if it was given as embeddings.
        core = msgspec.structs.replace(
            self.core,
            request_id=request_id,
            prompt_token_ids=[*prompt, *token_ids] if token_ids else prompt,
            sampling_params=params,
            block_hashes=None,
        )
        length = self.own_prompt_length or len(prompt or ())
        return replace(self, core=core, progress=None, failover=None, own_prompt_length=length)


def _without_spent_transfers(extra_args: dict[str, Any]) -> dict[str, Any]:
    """Leave out what tells an engine to read KV blocks or encoder outputs from another.

    Their owner frees them after one read, which an engine may have made even if it was lost before
    its first token. The next request finds its prompt cached, or computes it.
    """
    kept = {name: value for name, value in extra_args.items() if name != EC_TRANSFER}
    params = kept.get(KV_TRANSFER) or {}
    reads = {name for name in _READS if params.get(name)}
    if any(map(params.get, _SENDS)):
        # Whichever request finishes must still hold its blocks, and say where they are.
        kept[KV_TRANSFER] = {name: value for name, value in params.items() if name not in reads}
    elif reads:
        del kept[KV_TRANSFER]
    return kept  # Other params, such as a limit on offloading, hold for any number of requests.


@dataclass(slots=True)
class Delta:
    """What one engine step added to one request."""

    output: EngineCoreOutput
    engine: str
    """The id of the engine that made it."""
    timestamp: float
    """When the step ended, in seconds since the epoch."""
    report: LoopReport | None = None
    """What AdaptiveCompute has spent on the request so far. Each report replaces the last."""

    @property
    def is_last(self) -> bool:
        """Whether it is finished, and no audit's report may follow. See `AuditPlan.writes_at`."""
        if self.output.finish_reason is None:
            return False
        audit = self.report and self.report.audit
        return not (audit and audit.plan.writes_at is not None)


Deliver = Callable[[Delta], None]
"""Takes a stream's next delta, and must not block. If it raises, only its own stream fails."""

FailureKind = Literal["invalid", "unavailable", "internal", "fatal"]
"""Only `unavailable` is worth a retry. A `fatal` request may be what kills engines."""


class GenerationFailed(Exception):
    """A stream could not be finished. The message is fit to show to a client."""

    def __init__(self, message: str, kind: FailureKind = "unavailable") -> None:
        super().__init__(message, kind)
        self.message = message
        self.kind = kind

    def __str__(self) -> str:
        return self.message


class TokenSource(Protocol):
    async def generate(self, request: GenerationRequest, deliver: Deliver) -> None:
        """Deliver deltas up to one that is finished, and return. Or raise `GenerationFailed`.

        Cancelling the call aborts the request. `cluster/reader.py` reads a stream step by step.
        """


class Receiver(Generic[T]):
    """The waiting end of one stream, for a loop that serves many streams at once."""

    def __init__(self, deliver: Callable[[T], None]) -> None:
        self._deliver = deliver
        self.ended: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        """The stream's task awaits this, so cancelling that task stops the deliveries at once."""

    def put(self, item: T) -> None:
        if not self.ended.done():
            try:
                self._deliver(item)
            except Exception as error:  # It is raised in the stream's own task.
                self.end(error=error)

    def end(self, result: Any = None, error: Exception | None = None) -> None:
        if self.ended.done():
            return
        if error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(result)
