"""Decide which choices get a vote, and connect each vote to vLLM's front end."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams, SamplingType
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.output_processor import RequestState

from cluster.messages import NoVoteReason
from cluster.stream import EC_TRANSFER, KV_TRANSFER, Delta, TokenSource
from deployments.adaptive.kind_asker import KindAsker
from deployments.adaptive.startup.served_vocabulary import served_vocabulary
from deployments.adaptive.votes.options import VoteOptions
from deployments.gateway.openai.admission import Reservations
from deployments.gateway.openai.failures import engine_failure
from deployments.gateway.openai.request_context import RequestContext
from deployments.gateway.votes.series import VoteSeries
from deployments.gateway.votes.vote import Vote, VoteBackend

_FIELD = "adaptive_compute.votes"


class _Obstacle(NamedTuple):
    reason: NoVoteReason
    why: str


class Voting:
    def __init__(self, source: TokenSource, config: VllmConfig) -> None:
        self.series = VoteSeries()
        self._source, self._config = source, config
        self._tokenizer = cached_tokenizer_from_config(config.model_config)

    def plan(self, context: RequestContext, request: EngineCoreRequest) -> None:
        """Give the prompt that is about to be submitted its vote, or the reason that it has none.

        Only here are the model's own defaults for sampling known.
        """
        context.vote = context.no_vote = None
        if (options := context.votes) is None:
            return
        if obstacle := _obstacle_in(request.sampling_params):
            refuse_if_asked_for(options, obstacle.why)
            context.no_vote = obstacle.reason
        elif options.task.kind == "open":
            context.no_vote = "open"
        elif self._backend is None:
            refuse_if_asked_for(options, "need a tokenizer, and this server has none")
            context.no_vote = "unsupported"
        else:
            context.vote = Vote(self._backend, options)
        if context.no_vote:
            self.series.count_choices(context.no_vote, request.sampling_params.n)

    @cached_property
    def _backend(self) -> VoteBackend | None:
        model, tokenizer = self._config.model_config, self._tokenizer
        if tokenizer is None:
            return None
        vocabulary = served_vocabulary(tokenizer, self._config)
        kinds = KindAsker(
            self._source, tokenizer, vocabulary, model.max_model_len, name="vote-kind"
        )
        return VoteBackend(self._source, tokenizer, vocabulary, kinds, self.series)


def refuse_if_asked_for(options: VoteOptions | None, why: str) -> None:
    """A default must not turn away a request that works without it."""
    if options and options.is_asked_for:
        raise VLLMValidationError(f"{_FIELD}: votes {why}", parameter=_FIELD)


def within_max_n(options: VoteOptions | None, context: RequestContext) -> VoteOptions | None:
    """An operator's limit on the choices for one prompt holds for samples too."""
    most = context.admission.limits.max_n
    if options is None or options.votes <= most:
        return options
    refuse_if_asked_for(options, f"must be at most {most} on this server (gateway.max_n)")
    return replace(options, votes=most) if most > 1 else None


def _obstacle_in(params: SamplingParams) -> _Obstacle | None:
    if params.n > 1:
        why = f"give one choice, so n must be 1, not {params.n}"
        return _Obstacle("several_choices", why)
    is_greedy = params.sampling_type is SamplingType.GREEDY
    if is_greedy or params.top_k == 1 or params.min_p == 1 or params.trace_decode_token_ids:
        why = (
            "need samples that differ, but this request's sampling is greedy. "
            "Give a temperature above 0, and neither top_k=1 nor min_p=1"
        )
        return _Obstacle("greedy", why)
    if transfers := sorted({KV_TRANSFER, EC_TRANSFER} & (params.extra_args or {}).keys()):
        why = f"cannot be used with {transfers[0]}, which are for one request to an engine"
        return _Obstacle("unsupported", why)
    return None


class VoteHost:
    """The front end, as the vote for one choice sees it."""

    def __init__(
        self,
        state: RequestState,
        reservations: Reservations,
        context: RequestContext,
        count_choices: Callable[[], int],
    ) -> None:
        """`count_choices` gives those that are open in the whole Gateway."""
        self._reservations, self._owner = reservations, context.owner
        self._count_choices, self._places = count_choices, 0
        self.until_read: Callable[[int], Awaitable[None]] | None = (
            _reader_of(state) if context.keeps_chunks else None
        )

    def has_room(self) -> bool:
        taken, held = self._count_choices() + self._reservations.reserved, 1 + self._places
        return self._reservations.room.admits(self._owner, held + 1, held, taken)

    def hold_places(self, samples: int) -> None:
        self._reservations.add(self._owner, samples - self._places)
        self._places = samples

    def check(self, delta: Delta) -> None:
        if delta.output.error is not None:
            raise engine_failure(delta.output.error)


def _reader_of(state: RequestState) -> Callable[[int], Awaitable[None]]:
    """vLLM merges the tokens that a stream's reader has not yet taken."""

    async def until_read(tokens: int) -> None:
        while state.detokenizer.num_output_tokens() < tokens:  # noqa: ASYNC110
            await asyncio.sleep(0)  # They are in the queue for the front end's next turn.
        await state.queue.until_read()

    return until_read
