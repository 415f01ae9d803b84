"""The vocabulary of the model that is served, which the loop and the Gateway's parser share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from deployments.adaptive.startup.families import family_by_parser
from deployments.adaptive.vocabulary import Vocabulary

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.tokenizers import TokenizerLike


def served_vocabulary(tokenizer: TokenizerLike, config: VllmConfig) -> Vocabulary:
    reasoning = config.reasoning_config
    parser = config.structured_outputs_config.reasoning_parser
    family = family_by_parser(parser or (reasoning and reasoning.reasoning_parser))
    # vLLM adds these to each request's stop tokens, where they look like the client's own.
    ends = config.model_config.try_get_generation_config().get("eos_token_id")
    return Vocabulary.of(tokenizer, reasoning, family, [ends] if type(ends) is int else ends or ())
