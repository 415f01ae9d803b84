"""The reasoning loop: think, probe, and stop once the answer is settled."""

from __future__ import annotations

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING

from vllm.tokenizers import cached_tokenizer_from_config

from cluster.stream import Delta, GenerationRequest, TokenSource
from deployments.adaptive.chain import Chain
from deployments.adaptive.config import AdaptiveSettings
from deployments.adaptive.main_stream import MainStream
from deployments.adaptive.prober import Backend, Prober
from deployments.adaptive.splice import can_restart_after_thinking, continuation, join
from deployments.adaptive.startup import obstacles
from deployments.adaptive.vocabulary import Vocabulary

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger("ray.serve")

# A probe is ignored if the thinking ends before it returns. So that this is no race, it is also
# ignored if the thinking ends within its own length plus this many tokens.
_HEAD_START = 8


async def think(
    backend: Backend, request: GenerationRequest, chain: Chain
) -> AsyncGenerator[Delta, None]:
    """Stream `request`, closing its thinking at the first probe that settles the answer."""
    prober = Prober(backend, request, chain)

    async with MainStream(backend.source.generate(request), chain) as main:
        while await main.has_more():
            if delta := main.release(prober.is_probe_point):
                yield prober.stamp(delta)
                continue

            # A probe point. The main request runs on, but its tokens wait for the verdict.
            probe = await main.while_thinking(prober.ask(main.position, main.engine))
            if probe is None or not prober.is_settled_by(probe):
                continue
            if await main.thinks_on_for(probe.cost + _HEAD_START):
                break
        else:
            return  # No exit came: the output is the main request's, untouched.

        # Drop the held tokens, close the thinking, and let the model write its own answer.
        closing = chain.closing(main.position)
        rest = continuation(request, chain.token_ids[: main.position] + closing, main.engine)
        async with aclosing(backend.source.generate(rest)) as answer:
            first = await anext(answer)
            await main.close()  # No sooner, or its slot would go to another request.
            prober.note_exit(discarded_tokens=main.held_tokens)
            for delta in join(closing, first):
                yield prober.stamp(delta)
            async for delta in answer:
                yield delta


class AdaptiveLoop:
    """A `TokenSource` over another. `request.adaptive` holds the `Options`, or None for off."""

    def __init__(
        self, backend: Backend, constrains_thinking: bool = False, is_usable: bool = True
    ) -> None:
        self._backend = backend
        self._constrains_thinking = constrains_thinking
        self._is_usable = is_usable
        self._reasons_logged: set[str] = set()

    @classmethod
    def from_vllm_config(
        cls, source: TokenSource, vllm_config: VllmConfig, settings: AdaptiveSettings
    ) -> TokenSource:
        """The loop over `source`. If it cannot run on this server, the log says why."""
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

        vocabulary = Vocabulary.of(tokenizer, vllm_config.reasoning_config)
        if why_off := conflict or obstacles.unusable_markers(vocabulary):
            logger.log(level, why_off)
        elif vocabulary.markers is None:
            logger.log(level, obstacles.no_markers("the engines found no thinking markers"))
        elif not vllm_config.cache_config.enable_prefix_caching:
            logger.log(level, obstacles.NO_PREFIX_CACHE)

        backend = Backend(source, vocabulary, model.max_model_len, settings.probe_timeout_s)
        grammar = vllm_config.structured_outputs_config
        # Only a parser tells vLLM to hold a grammar back until the thinking ends.
        constrains_thinking = grammar.enable_in_reasoning or not grammar.reasoning_parser
        return cls(backend, constrains_thinking, is_usable=not why_off)

    def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        if request.adaptive is not None:
            if not (reason := self._why_it_cannot_be_cut(request)):
                chain = Chain(self._backend.vocabulary, request.core.prompt_token_ids)
                if not chain.is_over:
                    return think(self._backend, request, chain)
                reason = "its prompt switches thinking off"
            self._log_once(reason)
        return self._backend.source.generate(request)

    def _why_it_cannot_be_cut(self, request: GenerationRequest) -> str:
        """Why no second request could take over from this one halfway. Empty if one could."""
        core, vocabulary = request.core, self._backend.vocabulary
        params = core.sampling_params
        if not self._is_usable:
            return "it cannot run on this server (the log of the start says why)"
        if core.prompt_embeds is not None:
            return "its prompt is given as embeddings"
        if vocabulary.end_id in params.stop_token_ids:
            return "its stop_token_ids hold the marker that closes the thinking"
        if not (grammar := params.structured_outputs):
            return ""
        # A grammar that binds from the first token cannot be resumed in the middle.
        binds_at_once = core.reasoning_ended or self._constrains_thinking
        if not vocabulary.markers or (binds_at_once and not can_restart_after_thinking(grammar)):
            return "a grammar binds its output from the first token"
        return ""

    def _log_once(self, reason: str) -> None:
        if reason not in self._reasons_logged:
            self._reasons_logged.add(reason)
            logger.warning(
                "Adaptive compute did not run on a request, because %s. This is logged once.",
                reason,
            )
