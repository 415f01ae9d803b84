"""Carry a stream on from the tokens already delivered, when the replica that made it is lost."""

import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from cluster.stream import Deliver, Delta, GenerationFailed, GenerationRequest
from cluster.transport.rpc import PeerLost
from scheduler_plugin.hints import Lane

Attempt = Callable[[GenerationRequest, Deliver], Awaitable[None]]

MAX_ATTEMPTS = 16
"""Bounds a stream whose links keep being reset. Deaths have their own, lower limit."""
CANNOT_CONTINUE = "The replica was lost, and "
"""How a failure begins if the request could only start again. Its retry inherits its quarantine."""


async def with_failover(
    request: GenerationRequest,
    deliver: Deliver,
    first: Attempt,
    again: Attempt,
    before_giving_up: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Run `request` with `first`. Whenever its replica is lost, run the rest with `again`."""
    delivered: list[int] = []
    has_ended = False

    def receive(delta: Delta) -> None:
        nonlocal has_ended
        has_ended = has_ended or delta.output.finish_reason is not None
        delivered.extend(delta.output.new_token_ids)
        deliver(delta)

    attempt, rest = first, request
    for _ in range(MAX_ATTEMPTS):
        with suppress(PeerLost):
            return await attempt(rest, receive)
        if has_ended:  # The reply is whole. Only an audit's last report is lost.
            return None
        if obstacle := _obstacle(request, delivered):
            if before_giving_up:
                await before_giving_up()
            raise GenerationFailed(f"{CANNOT_CONTINUE}{obstacle}. Retry the request.")
        # The id is new, as after a reset the engine may still hold the old one.
        attempt, rest = again, request.continued(f"{request.id}-{uuid.uuid4().hex[:8]}", delivered)
    raise GenerationFailed(
        f"This request lost its replica {MAX_ATTEMPTS} times. Retry the request."
    )


def _obstacle(request: GenerationRequest, delivered: list[int]) -> str:
    """Why the rest of the stream would differ if `delivered` were moved into the prompt."""
    if request.lane is Lane.PROBE:
        return "a probe needs its cache"
    if not delivered:
        return ""
    if request.core.prompt_token_ids is None or request.core.prompt_embeds is not None:
        return "a prompt given as embeddings cannot be continued"
    if feature := _state_kept_by_engine(request.core.sampling_params):
        return f"a request with {feature} cannot be continued exactly"
    return ""


def _state_kept_by_engine(params: Any) -> str:
    features = {
        "a seed": params.seed is not None and params.temperature > 0,
        "structured output": params.structured_outputs,
        "a frequency or presence penalty": params.frequency_penalty or params.presence_penalty,
        "bad_words": params.bad_words,
        "thinking_token_budget": params.thinking_token_budget is not None,
        "repetition_detection": params.repetition_detection,
    }
    return next((name for name, used in features.items() if used), "")
