"""Ask the model whether one short answer is all that a request wants."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import msgspec
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from cluster.messages import AnswerKind
from cluster.reader import Reader
from cluster.stream import GenerationFailed, GenerationRequest, TokenSource
from deployments.adaptive.chain import Chain
from deployments.adaptive.questions import prefill_of, raise_if_aborted
from deployments.adaptive.reading.kind_questions import (
    PLAIN_EXAMPLES,
    QUESTIONS,
    KindQuestion,
    bar_between,
    log_odds,
)
from deployments.adaptive.vocabulary import Vocabulary
from scheduler_plugin.hints import Lane

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

_CANNOT_TELL = (
    "%s cannot tell which requests want one short answer, so only those that say so will settle. "
    'A client can ask for a \\boxed{} or a choice, or send "adaptive_compute": {"kind": "short"}.'
)


@dataclass(frozen=True, slots=True)
class _Encoded:
    """A question in the model's tokens. Each word of its reply is known by its first token."""

    question: KindQuestion
    token_ids: list[int]
    yes: list[int]
    no: list[int]

    @classmethod
    def of(cls, question: KindQuestion, vocabulary: Vocabulary) -> Self:
        """Encode a question and its replies.

        Words are encoded after the question, as a tokenizer may split them differently alone.
        """
        yes, no = (
            [vocabulary.encode(f"{question.text} {word}") for word in words.split()]
            for words in (question.yes, question.no)
        )
        columns = enumerate(zip(*yes, *no, strict=False))
        fork = next(position for position, ids in columns if len(set(ids)) > 1)
        yes_ids, no_ids = (sorted({each[fork] for each in side}) for side in (yes, no))
        return cls(question, yes[0][:fork], yes_ids, no_ids)


class KindAsker:
    """Asks for the kind of a replica's requests, and keeps the bars that each adapter must pass."""

    def __init__(
        self,
        source: TokenSource,
        tokenizer: TokenizerLike,
        vocabulary: Vocabulary,
        context: int,
        least_timeout_s: float = 0,
        name: str = "kind",
    ) -> None:
        """Each example gets `least_timeout_s` at least, however impatient the first tenant is.

        `name` goes into each question's id, as two askers may ask about one request.
        """
        self._name = name
        self._source, self._tokenizer, self._vocabulary = source, tokenizer, vocabulary
        self._context, self._least_timeout_s = context, least_timeout_s
        self._bars: dict[int | None, asyncio.Task[list[float] | None]] = {}
        self._numbers = itertools.count()

    async def ask(
        self,
        request: GenerationRequest,
        opening: list[int],
        engine: str | None,
        timeout_s: float,
        count_prefill: Callable[[int], None],
        most_uncached: int | None = None,
    ) -> AnswerKind:
        """Whether `request` wants a short answer or an open one.

        `opening` is the output before the thinking. `count_prefill` gets the prompt tokens that
        each question about the request computed. A question is refused if more than
        `most_uncached` tokens before it are not cached. Raises if one fails, is refused or is late.
        """
        request = replace(request, lane=Lane.PROBE, engine=engine, parent=request.id, adaptive=None)
        if not self._has_room([*request.core.prompt_token_ids, *opening]):
            return "open"
        if most_uncached is not None:
            longest = max(len(each.token_ids) for each in self._questions)
            request = replace(request, max_prefill=most_uncached + longest)
        async with asyncio.timeout(timeout_s):
            if (bars := await asyncio.shield(self._bars_for(request, timeout_s))) is None:
                return "open"
            scores = await _all_of(
                self._score(request, opening, each, count_prefill) for each in self._questions
            )
        logger.debug("%s scored %s, against bars of %s.", request.id, scores, bars)
        return "short" if all(s > bar for s, bar in zip(scores, bars, strict=True)) else "open"

    @cached_property
    def _questions(self) -> list[_Encoded]:
        return [_Encoded.of(question, self._vocabulary) for question in QUESTIONS]

    @cached_property
    def _new_line(self) -> list[int]:
        return self._vocabulary.encode("\n")

    def _has_room(self, prompt: Sequence[int]) -> bool:
        longest = max(len(each.token_ids) for each in self._questions)
        return len(prompt) + len(self._new_line) + longest < self._context

    def _bars_for(
        self, request: GenerationRequest, timeout_s: float
    ) -> asyncio.Task[list[float] | None]:
        """The task that finds the bars for the request's adapter.

        The task outlives the request that starts it. If it fails, the next starts another.
        """
        adapter = request.core.lora_request
        key = adapter.lora_int_id if adapter else None
        if key not in self._bars:
            self._bars[key] = asyncio.create_task(self._find_bars(request, timeout_s))
            self._bars[key].add_done_callback(partial(self._forget_if_failed, key))
        return self._bars[key]

    def _forget_if_failed(self, key: int | None, task: asyncio.Task[Any]) -> None:
        if task.cancelled() or task.exception():
            del self._bars[key]

    async def _find_bars(self, request: GenerationRequest, timeout_s: float) -> list[float] | None:
        bars = []
        for each in self._questions:
            if (bar := await self._find_bar(request, each, timeout_s)) is None:
                adapter = request.core.lora_request
                logger.warning(_CANNOT_TELL, adapter.lora_name if adapter else "The model")
                return None
            bars.append(bar)
        return bars

    async def _find_bar(
        self, request: GenerationRequest, encoded: _Encoded, timeout_s: float
    ) -> float | None:
        texts = (*PLAIN_EXAMPLES, *encoded.question.counterexamples)
        examples = [self._example(text, request) for text in texts]
        if not all(self._has_room(each.core.prompt_token_ids) for each in examples):
            return None
        async with asyncio.timeout(max(timeout_s, self._least_timeout_s) * len(examples)):
            # The examples serve all requests, so none is charged for them.
            scores = await _all_of(
                self._score(each, [], encoded, lambda _: None) for each in examples
            )
        logger.debug("The examples of %r scored %s.", encoded.question.text, scores)
        return bar_between(scores[: len(PLAIN_EXAMPLES)], scores[len(PLAIN_EXAMPLES) :])

    def _example(self, text: str, request: GenerationRequest) -> GenerationRequest:
        """An example, for the rank and the adapter of `request` but with none of its data.

        All tenants wait for it, so it belongs to none, and is never background work.
        """
        core = EngineCoreRequest(
            request_id=request.id,
            prompt_token_ids=self._start_of_thinking(text),
            mm_features=None,
            sampling_params=SamplingParams(),
            pooling_params=None,
            arrival_time=request.core.arrival_time,
            lora_request=request.core.lora_request,
            cache_salt=None,
            data_parallel_rank=None,
        )
        return GenerationRequest(core, Lane.PROBE, engine=request.engine, model=request.model)

    def _start_of_thinking(self, text: str) -> list[int]:
        """The prompt of a chat of one message, with the thinking opened."""
        vocabulary = self._vocabulary
        try:
            rendered = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": text}],
                add_generation_prompt=True,
                return_dict=False,
                enable_thinking=True,
                thinking=True,
            )
            prompt = vocabulary.encode(rendered) if isinstance(rendered, str) else list(rendered)
        except ValueError:  # The tokenizer has no chat template.
            prompt = vocabulary.encode(text)
        if vocabulary.markers is None or Chain(vocabulary, prompt).start is not None:
            return prompt
        marker = vocabulary.markers.start
        if marker in vocabulary.control_ids:
            return [*prompt, vocabulary.control_ids[marker]]
        return [*prompt, *vocabulary.encode(marker)]

    async def _score(
        self,
        request: GenerationRequest,
        opening: list[int],
        encoded: _Encoded,
        count_prefill: Callable[[int], None],
    ) -> float:
        """The log odds of a yes. The prompt, its images and its salt stay, so the cache hits."""
        last = (opening or request.core.prompt_token_ids)[-1]
        new_line = [] if self._vocabulary.piece(last).endswith("\n") else self._new_line
        question_id = f"{request.id}-{self._name}-{next(self._numbers)}"
        asking = request.continued(question_id, [*opening, *new_line, *encoded.token_ids])
        wanted = sorted({*encoded.yes, *encoded.no})
        columns = slice(1, 1 + len(wanted))  # After the sampled token, and before any padding.
        params = SamplingParams(
            temperature=0, max_tokens=1, logprob_token_ids=wanted, detokenize=False
        )
        core = msgspec.structs.replace(asking.core, sampling_params=params)
        async with Reader(self._source, replace(asking, core=core)) as stream:
            async for delta in stream:
                count_prefill(prefill_of(delta.output))
                raise_if_aborted(delta.output)
                rows = delta.output.new_logprobs
                if rows is not None and rows.logprob_token_ids[0, columns].tolist() == wanted:
                    found = dict(zip(wanted, rows.logprobs[0, columns].tolist(), strict=True))
                    return log_odds([found[i] for i in encoded.yes], [found[i] for i in encoded.no])
        raise GenerationFailed("The engine did not score the tokens asked for.", "internal")


async def _all_of(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but the first failure also cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
