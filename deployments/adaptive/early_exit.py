"""Close the thinking, and have the model write its own answer."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from vllm.sampling_params import SamplingParams

from cluster.reader import Reader
from cluster.stream import Deliver, Delta, GenerationRequest
from deployments.adaptive.answer_start import AnswerStart
from deployments.adaptive.chain import ANSWER_CUE, Chain
from deployments.adaptive.prober import Backend
from deployments.adaptive.questions import prefill_of
from deployments.adaptive.splice import can_restart_after_thinking, continuation, join
from deployments.adaptive.vocabulary import Vocabulary

_FEWEST_ANSWER_TOKENS = 2
"""The first is often a line break."""
_NEVER = -100.0


class HeldStream(Protocol):
    """The client's request, of which `position` tokens have been delivered. See `MainStream`."""

    position: int
    engine: str | None

    @property
    def held_tokens(self) -> int: ...

    @property
    def first_if_held(self) -> Delta | None: ...

    async def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class BegunAnswer:
    """An answer that the model has begun, and what the exit cost."""

    stream: Callable[[Deliver], Awaitable[None]]
    """Streams the closing tokens and the answer."""
    prefill_tokens: int
    discarded_tokens: int
    """The thinking that was held back, and the start of an answer that had to be asked again."""


def chain_for(request: GenerationRequest, vocabulary: Vocabulary) -> Chain:
    """An empty chain, which ends and is closed as the request's tools and grammar demand."""
    options, grammar = request.adaptive, request.core.sampling_params.structured_outputs
    assert options is not None  # Other requests bypass the loop.
    has_grammar = bool(grammar) and not can_restart_after_thinking(grammar)
    return Chain(
        vocabulary,
        request.core.prompt_token_ids,
        options.reads_past_code,
        options.has_tools,
        has_format=has_grammar or options.kind in ("json", "tool_call"),
    )


@asynccontextmanager
async def answer_after_exit(
    backend: Backend, request: GenerationRequest, chain: Chain, main: HeldStream
) -> AsyncIterator[BegunAnswer]:
    """Have the model begin its answer, in place of the tokens that `main` holds back."""
    vocabulary, is_free_text = backend.vocabulary, _is_free_text(request.core.sampling_params)
    thinking, inserted = chain.token_ids[: main.position], chain.closing(main.position)
    cue = _cue_for(request.core.sampling_params) if chain.may_begin_answer else ""
    cued = inserted + vocabulary.encode(cue)
    rest = continuation(request, thinking + inserted, main.engine)

    async with AsyncExitStack() as streams:
        answer = await streams.enter_async_context(Reader(backend.source, rest))
        first = await anext(answer)
        await main.close()  # Only now, so that the continuation gets the main request's slot.
        start = AnswerStart(vocabulary, is_free_text)
        await start.read(first, answer)
        prefill, discarded = prefill_of(first.output), main.held_tokens

        has_room = len(thinking) + len(cued) < backend.token_limit(request)
        if (start.thinks_again or start.is_empty) and has_room:
            # Ask once more. The new request takes over the slot in its turn.
            again = continuation(request, thinking + cued, start.deltas[-1].engine)
            again = replace(again.continued(f"{rest.id}-cued", []), parent=rest.id)
            _insist_on_an_answer(again.core.sampling_params, vocabulary.start_id)
            failed, inserted = answer, cued
            answer = await streams.enter_async_context(Reader(backend.source, again))
            first = await anext(answer)
            await failed.close()
            prefill += prefill_of(first.output)
            discarded += sum(len(delta.output.new_token_ids) for delta in start.deltas)
            start = AnswerStart(vocabulary, is_free_text)
            await start.read(first, answer)

        inserted = start.keep_one_marker(inserted)
        opening = [*join(inserted, start.deltas[0], main.first_if_held), *start.deltas[1:]]

        async def stream(deliver: Deliver) -> None:
            def receive(delta: Delta) -> None:
                start.follow(delta)
                deliver(delta)

            for delta in opening:
                deliver(delta)
            await answer.forward(receive)

        yield BegunAnswer(stream, prefill, discarded)


def _cue_for(params: SamplingParams) -> str:
    """The words that lead into an answer, chosen so that they hold no stop string."""
    cues = ANSWER_CUE, ANSWER_CUE.lstrip()
    return next((cue for cue in cues if not any(stop in cue for stop in params.stop or ())), "")


def _is_free_text(params: SamplingParams) -> bool:
    """Whether the answer may be prose.

    A structural tag binds only the calls in a reply, and Mistral's own grammar does likewise.
    """
    grammar = params.structured_outputs
    return not grammar or bool(grammar.structural_tag) or can_restart_after_thinking(grammar)


def _insist_on_an_answer(params: SamplingParams, start_id: int | None) -> None:
    """Keep the model from ending its turn at once, and from opening its thinking."""
    if params.structured_outputs is None:  # A grammar may allow nothing else.
        params.min_tokens = min(max(params.min_tokens, _FEWEST_ANSWER_TOKENS), params.max_tokens)
    if start_id is not None and not params.logit_bias:  # The client's may be at the size limit.
        params.logit_bias = {start_id: _NEVER}
