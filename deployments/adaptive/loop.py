"""The reasoning loop: think, probe, and stop once the answer is settled or must be given."""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm.tokenizers import cached_tokenizer_from_config

from cluster.messages import ExitReason
from cluster.stream import Deliver, Delta, GenerationRequest, TokenSource
from deployments.adaptive.answer_writer import AnswerWriter
from deployments.adaptive.audited_stream import Audited
from deployments.adaptive.chain import Chain
from deployments.adaptive.config import AdaptiveSettings
from deployments.adaptive.cutoffs.watch import Cutoffs
from deployments.adaptive.drafter import Drafted, draft_first, may_draft
from deployments.adaptive.early_exit import answer_after_exit, chain_for
from deployments.adaptive.kind_asker import KindAsker
from deployments.adaptive.main_stream import MainStream
from deployments.adaptive.prober import Backend, Prober
from deployments.adaptive.schedule import CacheLayout, tokens_to_confirm
from deployments.adaptive.splice import can_restart_after_thinking, join, remainder
from deployments.adaptive.startup import obstacles
from deployments.adaptive.startup.served_vocabulary import served_vocabulary
from deployments.adaptive.under_load import Shedding, UnderLoad

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger("ray.serve")


async def think(
    backend: Backend,
    request: GenerationRequest,
    chain: Chain,
    cutoffs: Cutoffs,
    load: UnderLoad,
    deliver: Deliver,
    drafted: Drafted | None = None,
) -> None:
    """Stream `request`, closing its thinking once a probe settles the answer, or at a cutoff."""
    prober = Prober(backend, request, chain, load, drafted.report if drafted else None)

    def may_stop_at(position: int) -> object:
        return cutoffs.reason_at(position) or prober.is_probe_point(position)

    def deliver_with_report(delta: Delta) -> None:
        deliver(prober.attach_report(delta))

    source = drafted or backend.source
    async with MainStream(source, remainder(request), chain, cutoffs.follow) as main:
        while await main.release_until(may_stop_at, deliver_with_report):
            is_cutoff = cutoffs.reason_at(main.position)
            if reason := await (_cut_off(main, cutoffs) if is_cutoff else _probe(main, prober)):
                break
        else:
            return  # No early exit: the client got the main request's output unchanged.

        load.reason = reason
        if reason == "settled" and (written := prober.take_answer()):
            await main.close()
            prober.note_exit(reason, main.position, main.held_tokens, prefill=0)
            for delta in join(chain.closing(main.position), written[0]) + written[1:]:
                deliver_with_report(delta)
            return
        async with answer_after_exit(backend, request, chain, main) as answer:
            prober.note_exit(reason, main.position, answer.discarded_tokens, answer.prefill_tokens)
            await answer.stream(deliver_with_report)


async def _cut_off(main: MainStream, cutoffs: Cutoffs) -> ExitReason | None:
    """The reason to close the thinking at a cutoff, or None to let it go on.

    Near the token limit the model thinks on, with its tokens held back, as it may yet finish.
    """
    if (reason := cutoffs.reason_at(main.position)) != "max_tokens":
        return reason
    await main.hold_until(lambda: cutoffs.cannot_wait)
    return cutoffs.decide_at_the_reserve(main.position)


async def _probe(main: MainStream, prober: Prober) -> ExitReason | None:
    """Probe, while the main request runs on unseen. Returns the reason to exit, if any."""
    probe = await main.probe(prober.ask)
    reason = probe and prober.judge(probe)
    if probe and reason and await main.keeps_thinking_for(tokens_to_confirm(probe)):
        return reason
    main.raise_if_failed()  # But for the fault, an exit might have dropped the held tokens.
    return None


def cache_layout(vllm_config: VllmConfig) -> CacheLayout:
    """Read a started engine's config. Loading a hybrid model enlarges the block sizes in it."""
    cache, model = vllm_config.cache_config, vllm_config.model_config
    state_block = 0
    if cache.enable_prefix_caching and (model.is_hybrid or model.is_attention_free):
        # `prefix_match_unit` gives finer hits only in prompts: a decode keeps no state in between.
        state_block = math.lcm(cache.block_size, cache.mamba_block_size or 1)
    return CacheLayout(state_block, vllm_config.num_hash_lookahead_tokens)


class AdaptiveLoop:
    """Wraps a `TokenSource`, and runs `think` on each request that has `LoopOptions`.

    A request whose `adaptive` is None passes straight through.
    """

    def __init__(
        self,
        backend: Backend,
        constrains_thinking: bool = False,
        is_usable: bool = True,
        writer: AnswerWriter | None = None,
    ) -> None:
        self._backend = backend
        self._constrains_thinking = constrains_thinking
        self._is_usable = is_usable
        self._writer = writer or AnswerWriter()
        self._reasons_logged: set[str] = set()

    @classmethod
    def from_vllm_config(
        cls,
        source: TokenSource,
        vllm_config: VllmConfig,
        settings: AdaptiveSettings,
        shedding: Shedding | None = None,
        writer: AnswerWriter | None = None,
    ) -> TokenSource:
        """Add early exit to `source`. If early exit cannot run on this server, log why."""
        model = vllm_config.model_config
        conflict = obstacles.conflicting_option(
            model.logprobs_mode, model.return_sampling_mask, vllm_config.aux_output_config.enabled
        )
        if conflict and settings.enabled:
            raise ValueError(conflict)
        level = logging.WARNING if settings.enabled else logging.INFO
        if (tokenizer := cached_tokenizer_from_config(model)) is None:
            logger.log(level, obstacles.NO_TOKENIZER)
            return source

        vocabulary = served_vocabulary(tokenizer, vllm_config)
        if why_off := conflict or obstacles.unusable_markers(vocabulary):
            logger.log(level, why_off)
        elif vocabulary.markers is None:
            logger.log(level, obstacles.no_markers("the engines found no thinking markers"))
        elif not vllm_config.cache_config.enable_prefix_caching:
            logger.log(level, obstacles.NO_PREFIX_CACHE)

        limits = model.max_model_len, settings.probe_timeout_s
        kinds = KindAsker(source, tokenizer, vocabulary, *limits)
        cache = cache_layout(vllm_config)
        backend = Backend(
            source, vocabulary, *limits, kinds, cache, shedding=shedding or Shedding()
        )
        grammar = vllm_config.structured_outputs_config
        # Without a reasoning parser, vLLM applies a structured-output grammar to the thinking too.
        constrains_thinking = grammar.enable_in_reasoning or not grammar.reasoning_parser
        return cls(backend, constrains_thinking, is_usable=not why_off, writer=writer)

    async def generate(self, request: GenerationRequest, deliver: Deliver) -> None:
        if request.adaptive is not None:
            if not (reason := self._why_no_early_exit(request)):
                chain = chain_for(request, self._backend.vocabulary)
                if not chain.is_over:
                    chain.extend(request.progress.token_ids if request.progress else ())
                    return await self._think(request, chain, deliver)
                reason = "its prompt switches thinking off"
            self._log_once(reason)
        # With no options, the engine knows that the autopilot cannot cut this request.
        rest = replace(remainder(request), adaptive=None)
        return await self._backend.source.generate(rest, deliver)

    async def _think(self, request: GenerationRequest, chain: Chain, deliver: Deliver) -> None:
        backend, options = self._backend, request.adaptive
        assert options is not None
        cutoffs = Cutoffs(request, chain, backend.vocabulary, backend.token_limit(request))
        audited = options.audit and Audited(request, chain, backend.vocabulary, cutoffs, deliver)
        deliver = audited.receive if audited else deliver
        with backend.shedding.watching(chain, request) as load:
            if may_draft(backend, request):
                async with draft_first(backend, request, load) as drafted:
                    if drafted.report.reason == "draft":
                        await drafted.generate(request, deliver)
                    else:
                        request = drafted.request
                        await think(backend, request, chain, cutoffs, load, deliver, drafted)
            else:
                await think(backend, request, chain, cutoffs, load, deliver)
        if audited:
            await audited.write_answer(self._writer, backend)

    def _why_no_early_exit(self, request: GenerationRequest) -> str:
        """Why a continuation could not take over from this request. Empty if it could."""
        core, vocabulary = request.core, self._backend.vocabulary
        params = core.sampling_params
        if not self._is_usable:
            return "it cannot run on this server (the start-up log says why)"
        if core.prompt_embeds is not None:
            return "its prompt is given as embeddings"
        if vocabulary.end_id in params.stop_token_ids:
            return "its stop_token_ids include the marker that closes the thinking"
        if vocabulary.markers is None and request.adaptive and request.adaptive.has_tools:
            return "it has tools, and with no thinking markers an exit would rule out a call"
        if not (grammar := params.structured_outputs):
            return ""
        # A continuation starts its grammar afresh, which is wrong if the thinking was part of it.
        covers_thinking = core.reasoning_ended or self._constrains_thinking
        if not vocabulary.markers or (covers_thinking and not can_restart_after_thinking(grammar)):
            return "a structured-output grammar applies from its first token"
        return ""

    def _log_once(self, reason: str) -> None:
        if reason not in self._reasons_logged:
            self._reasons_logged.add(reason)
            logger.warning(
                "Adaptive compute did not run on a request, because %s. This is logged once.",
                reason,
            )
