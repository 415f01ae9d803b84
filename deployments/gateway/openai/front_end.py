"""vLLM's `AsyncLLM`, with its core somewhere else.

Input checks, detokenising, stop strings, `n>1` and logprobs all stay vLLM's own.
"""

import asyncio
import os
import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from http import HTTPStatus
from typing import Any

from vllm.config import VllmConfig
from vllm.exceptions import (
    GracefulHTTPError,
    MaxQueuedTokensError,
    QueueOverflowError,
    VLLMValidationError,
)
from vllm.renderers import BaseRenderer
from vllm.renderers.inputs.preprocess import extract_prompt_len
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import RequestState

from cluster.routing.pool import EnginePool
from cluster.routing.remote_prefill import NOT_THE_CLIENTS
from cluster.stream import KV_TRANSFER, GenerationFailed
from deployments.gateway.availability import Availability
from deployments.gateway.openai import engine_limits, logprob_limits, tenant_caches
from deployments.gateway.openai.admission import Admission, Reservations
from deployments.gateway.openai.failures import request_error
from deployments.gateway.openai.pacing import ChunkBudget, PacedCollector, may_merge
from deployments.gateway.openai.remote_core import RemoteCore
from deployments.gateway.openai.request_context import current_context
from deployments.gateway.openai.usage import UsageReporter
from deployments.gateway.openai.voting import VoteHost, Voting
from deployments.patches import async_llm, choice_states
from scheduler_plugin.shares import NO_TENANT, Account

_DEAD_END = (
    "No output can satisfy the request's grammar (structured_outputs, response_format or tools) "
    "together with its other options."
)


def process_steps_whole() -> None:
    """Call this before vLLM caches its variables, as a front end may be built at any time.

    vLLM would pause within each large step. Streams would then send a backlog token by token,
    where one merged chunk each lets the Gateway catch up.
    """
    os.environ.setdefault("VLLM_V1_OUTPUT_PROC_CHUNK_SIZE", str(sys.maxsize))


class FrontEnd(AsyncLLM):
    def __init__(
        self,
        config: VllmConfig,
        renderer: BaseRenderer,
        core: RemoteCore,
        pool: EnginePool,
        usage: UsageReporter,
        chunks: ChunkBudget,
        log_requests: bool,
        is_only_gateway: bool,
        voting: Voting,
        engines: Availability,
    ) -> None:
        self._engines = engines
        self.voting = voting
        self._pool = pool
        self._chunks = chunks
        self.count_background_refusal: Callable[[], None] = lambda: None
        self._reservations = Reservations(config.scheduler_config.max_num_queued_reqs)
        async_llm.collect_outputs_with(PacedCollector)
        with async_llm.building_with(core, usage, renderer):
            super().__init__(
                config,
                executor_class=None,
                log_stats=True,
                log_requests=log_requests,
                # With several clients, vLLM lets one stop a profile that another has started.
                client_count=1 if is_only_gateway else 2,
            )
        self._process_inputs = async_llm.take_over_processing(self.input_processor)
        choice_states.watch_choices(self.output_processor, self._begin_choice)

    def check_admission(self, n: int = 1, request_id: str | None = None) -> None:
        """Refuse a request that does not fit, or reserve room for its choices.

        vLLM calls this before it renders the request, and again, with an id, as it submits it.
        """
        context = current_context()
        admission, owner = context.admission, context.owner
        admission.check_size(n)
        wanted = max(n, admission.choices)
        self._reservations.check_could_fit(owner, wanted)
        if why := self._engines.refusal():
            raise GracefulHTTPError(why, HTTPStatus.SERVICE_UNAVAILABLE)
        try:
            self._check_share(admission, owner, wanted)
            super().check_admission(
                wanted + self._reservations.reserved - admission.reserved, request_id
            )
        except (QueueOverflowError, MaxQueuedTokensError) as error:
            if isinstance(error, QueueOverflowError):
                self._reservations.log_refusal(owner)
                if context.meter:
                    context.meter.account.refusals["gateway_full"] += 1
            error.args = ((message := self._engines.overloaded(error.message)),)
            error.message = message
            raise
        admission.reserve(self._reservations, owner, wanted if request_id is None else wanted - n)

    def _check_share(self, admission: Admission, owner: Account, wanted: int) -> None:
        """A request keeps what it has reserved, and one that has begun may go on."""
        if wanted <= admission.reserved or admission.decided.is_set():
            return
        taken = self.get_num_unfinished_requests() + self._reservations.reserved
        if not self._reservations.room.admits(owner, wanted, admission.reserved, taken):
            if owner.is_background:  # It is meant to wait, so no alert should count it.
                self.count_background_refusal()
            else:
                self.logger_manager.record_admission_rejection("max_num_queued_reqs")
            raise QueueOverflowError

    def _begin_choice(self, state: RequestState) -> Callable[[], None] | None:
        context = current_context()
        if vote := context.vote:
            vote.gateway = VoteHost(
                state, self._reservations, context, self.get_num_unfinished_requests
            )
        if (owner := context.owner) == NO_TENANT:
            return None
        room = self._reservations.room
        room.add(owner, 1)
        count = context.meter.begin_choice(state, vote) if context.meter else None

        def end() -> None:
            room.add(owner, -1)
            if count:
                count()

        return end

    def generate(
        self, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[Any, None]:
        """Count the prompt, and return vLLM's stream for it.

        This is not a generator itself, so all of a request's prompts count before any is sent.
        """
        tokens = extract_prompt_len(self.model_config, prompt)
        vocabulary = self.model_config.get_vocab_size()
        current_context().admission.ask(sampling_params, tokens, vocabulary)
        outputs = super().generate(prompt, sampling_params, *args, **kwargs)
        return outputs if sampling_params.structured_outputs is None else _blame_grammar(outputs)

    async def add_request(
        self, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> PacedCollector:
        context = current_context()
        admission, meter = context.admission, context.meter
        try:
            async with admission.submitting:
                if admission.choices > params.n:
                    await asyncio.sleep(0)  # Other streams run between the prompts of a batch.
                prepare = partial(self._prepare, request_id, prompt, params, *args, **kwargs)
                request = await asyncio.to_thread(prepare) if _is_slow(params) else prepare()
                prompt = async_llm.processed(prompt, request)
                self.voting.plan(context, request)
                context.begin_prompt(params.n)
                if meter:
                    search = choice_states.beam_search_of(request_id, params)
                    meter.begin_prompt(search, may_refuse=not admission.decided.is_set())
                collector = await super().add_request(request_id, prompt, params, *args, **kwargs)
        except Exception as error:
            await admission.refuse(error)
            raise
        admission.submitted(params.n)
        if meter:
            meter.end_prompt(is_last=not admission.choices)
        if context.has_reports:
            collector.on_finish = partial(context.finish, len(context.choices) - params.n)
        if may_merge(params) and not context.keeps_chunks:
            collector.budget = self._chunks
        return collector

    def _prepare(
        self,
        request_id: str,
        prompt: Any,
        params: Any,
        *args: Any,
        prompt_text: str | None = None,
        reasoning_ended: bool | None = None,
        reasoning_parser_kwargs: Any = None,
        **kwargs: Any,
    ) -> EngineCoreRequest:
        request = self._process_inputs(request_id, prompt, params, ("generate",), *args, **kwargs)
        engine_limits.check(request, reasoning_parser_kwargs)
        logprob_limits.apply(request.sampling_params, self.model_config.get_vocab_size())
        tenant_caches.keep_apart(request, current_context().tenant.name)
        if (request.sampling_params.extra_args or {}).get(KV_TRANSFER) and self._pool.only_decodes:
            raise VLLMValidationError(f"{KV_TRANSFER} {NOT_THE_CLIENTS}.", parameter=KV_TRANSFER)
        if self.vllm_config.kv_transfer_config is None:
            _drop_claimed_cache_hits(request.sampling_params)
        return request


async def _blame_grammar(outputs: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    """Answer 400 if the grammar failed to compile or to go on. A core gives no reason for that."""
    async with aclosing(outputs):
        async for output in outputs:
            if any(choice.finish_reason == "error" for choice in output.outputs):
                raise request_error(GenerationFailed(_DEAD_END, "invalid")).to_exception()
            yield output


def _drop_claimed_cache_hits(params: Any) -> None:
    """vLLM would report these as `cached_tokens`, though no other engine made the prefill."""
    if transfer := (params.extra_args or {}).get("kv_transfer_params"):
        transfer.pop("remote_prefill_cached_tokens", None)


def _is_slow(params: Any) -> bool:
    """Whether checking `params` means parsing a grammar or tokenizing."""
    return params.structured_outputs is not None or bool(params.bad_words)
