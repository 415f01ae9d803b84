"""The reasoning loop: think, probe, and stop once the answer is settled."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Self

from vllm.tokenizers import cached_tokenizer_from_config

from cluster.stream import Delta, GenerationRequest, TokenSource
from deployments.adaptive.chain import Chain
from deployments.adaptive.config import AdaptiveSettings
from deployments.adaptive.main_stream import MainStream
from deployments.adaptive.prober import Backend, Prober
from deployments.adaptive.splice import continuation, join
from deployments.adaptive.vocabulary import Vocabulary

if TYPE_CHECKING:
    from vllm.config import VllmConfig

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

    @classmethod
    def from_vllm_config(
        cls, source: TokenSource, vllm_config: VllmConfig, settings: AdaptiveSettings
    ) -> Self:
        model = vllm_config.model_config
        conflict = _conflicting_option(vllm_config)
        if conflict and settings.enabled:
            raise ValueError(f"adaptive_compute.enabled cannot be combined with {conflict}")
        vocabulary = Vocabulary.of(
            cached_tokenizer_from_config(model), vllm_config.reasoning_config
        )
        backend = Backend(source, vocabulary, model.max_model_len, settings.probe_timeout_s)
        grammar = vllm_config.structured_outputs_config
        # Only a parser tells vLLM to hold a grammar back until the thinking ends.
        constrains_thinking = grammar.enable_in_reasoning or not grammar.reasoning_parser
        return cls(backend, constrains_thinking, is_usable=conflict is None)

    def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        if request.adaptive is not None and self._is_usable and self._can_be_cut(request):
            chain = Chain(self._backend.vocabulary, request.core.prompt_token_ids)
            if not chain.is_over:  # It is when the prompt switches thinking off.
                return think(self._backend, request, chain)
        return self._backend.source.generate(request)

    def _can_be_cut(self, request: GenerationRequest) -> bool:
        """Whether a second request could take over from this one halfway."""
        core, vocabulary = request.core, self._backend.vocabulary
        params = core.sampling_params
        if core.prompt_embeds is not None or vocabulary.end_id in params.stop_token_ids:
            return False
        # A grammar that binds from the first token cannot be resumed in the middle.
        binds_at_once = core.reasoning_ended or self._constrains_thinking or not vocabulary.markers
        return not (params.structured_outputs and binds_at_once)


def _conflicting_option(config: VllmConfig) -> str | None:
    """An engine option under which a probe has no probabilities, or a splice would lose data."""
    conflicts = {
        "a logprobs_mode that returns logits": config.model_config.logprobs_mode.endswith("logits"),
        "return_sampling_mask": config.model_config.return_sampling_mask,
        "returning routed experts": config.aux_output_config.enabled,
    }
    return next((name for name, is_set in conflicts.items() if is_set), None)
