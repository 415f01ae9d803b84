"""Try a reasoning config on the model's tokenizer before any engine starts."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from vllm.config import ReasoningConfig
from vllm.reasoning import ReasoningParserManager
from vllm.renderers.chat_utils import load_chat_template
from vllm.tokenizers import TokenizerLike, cached_tokenizer_from_config

from deployments.adaptive.chain import Chain
from deployments.adaptive.startup import obstacles
from deployments.adaptive.startup.families import GEMMA4, MAGISTRAL, QWEN3, family_by_parser
from deployments.adaptive.vocabulary import Vocabulary


@dataclass(frozen=True)
class MarkerCheck:
    """The result of `check_markers`. The fields mean the same as in `thinking.Thinking`."""

    markers: tuple[str, str] | None = None
    why_off: str = ""
    note: str = ""


def check_markers(
    config: Mapping[str, str], args: argparse.Namespace, allow_text: bool
) -> MarkerCheck:
    """`config` holds the fields of the `ReasoningConfig` that the engines will be given.

    `allow_text` accepts markers that are plain text, if the model has no tokens for thinking.
    """
    reasoning, model = ReasoningConfig(**config), _tokenizer_settings(args)
    parser = reasoning.reasoning_parser
    if args.reasoning_parser_plugin and parser not in ReasoningParserManager.list_registered():
        return _unchecked(reasoning, f"the {parser} parser comes from a plugin")
    if (tokenizer := _load_tokenizer(model)) is None:
        return _unchecked(reasoning, f"the tokenizer of {model.tokenizer} cannot be read from here")
    try:
        reasoning.initialize_token_ids(model)
    except Exception as error:  # Each parser refuses a tokenizer in its own way.
        reason = f"the {parser} parser cannot be used with this model ({error})"
        return MarkerCheck(why_off=obstacles.will_not_run(reason, obstacles.NAME_A_PARSER))

    vocabulary = Vocabulary.of(tokenizer, reasoning)
    if why_off := obstacles.unusable_markers(vocabulary):
        return MarkerCheck(why_off=why_off)
    if vocabulary.markers is None:
        return MarkerCheck(why_off=obstacles.no_markers(f"the {parser} parser defines no markers"))
    start, end = markers = vocabulary.markers.start, vocabulary.markers.end
    if vocabulary.controls_in(end):
        return MarkerCheck(markers, note=_why_it_may_not_think(parser, tokenizer, vocabulary, args))
    reason = f"{start} and {end} are not control tokens of this model"
    if allow_text:
        note = f"Adaptive compute runs only where the model writes its markers as text: {reason}."
        return MarkerCheck(markers, note=note)
    advice = f"If it writes them as text, set engine.reasoning_parser={parser}."
    return MarkerCheck(why_off=obstacles.no_markers(reason, advice))


def given_template(args: argparse.Namespace) -> str | None:
    try:
        return load_chat_template(args.chat_template)
    except ValueError:  # The file may exist only where the Gateways run.
        return None


def _tokenizer_settings(args: argparse.Namespace) -> SimpleNamespace:
    """The `ModelConfig` fields needed to load a tokenizer. A real config takes seconds to build."""
    return SimpleNamespace(
        model=args.model,
        tokenizer=args.tokenizer or args.model,
        tokenizer_mode=args.tokenizer_mode,
        tokenizer_revision=args.tokenizer_revision or args.revision,
        code_revision=args.code_revision,
        trust_remote_code=args.trust_remote_code,
        runner_type="generate",
        skip_tokenizer_init=False,
    )


def _load_tokenizer(model: SimpleNamespace) -> TokenizerLike | None:
    source = model.tokenizer
    if "://" in source or (source.startswith(("/", ".", "~")) and not Path(source).exists()):
        return None  # Only the cluster's nodes can read it, and vLLM would retry for seconds.
    try:
        return cached_tokenizer_from_config(model)
    except Exception:  # The engines may be able to load it. If not, vLLM reports why.
        return None


def _unchecked(reasoning: ReasoningConfig, reason: str) -> MarkerCheck:
    family = family_by_parser(reasoning.reasoning_parser)
    given = reasoning.reasoning_start_str, reasoning.reasoning_end_str
    note = (
        f"The thinking markers were not checked, because {reason}. AdaptiveCompute checks them "
        "when it starts, and logs a warning if adaptive compute will not run."
    )
    return MarkerCheck(family.markers if family else given if all(given) else None, note=note)


def _why_it_may_not_think(
    parser: str, tokenizer: TokenizerLike, vocabulary: Vocabulary, args: argparse.Namespace
) -> str:
    family = family_by_parser(parser) or QWEN3
    if family is MAGISTRAL:
        return (
            "Magistral thinks only if its system prompt asks it to, so adaptive compute runs only "
            "on requests with such a prompt. The model's own is in its SYSTEM_PROMPT.txt."
        )
    defaults = args.default_chat_template_kwargs or {}
    # A small Gemma 4's prompt does not show that thinking is off, so look at the switch itself.
    is_off = family is GEMMA4 and not defaults.get(family.switch)
    if not is_off and not _prompt_closes_thinking(tokenizer, vocabulary, args):
        return ""
    switch = json.dumps({family.switch: True})
    return (
        "This model does not think by default, so adaptive compute runs only on requests that "
        f"send chat_template_kwargs={switch}. For all requests, set "
        f"engine.default_chat_template_kwargs={switch}."
    )


def _prompt_closes_thinking(
    tokenizer: TokenizerLike, vocabulary: Vocabulary, args: argparse.Namespace
) -> bool:
    try:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": "Hello."}],
            chat_template=given_template(args),
            add_generation_prompt=True,
            tokenize=False,
            **(args.default_chat_template_kwargs or {}),
        )
    except Exception:  # There may be no template, and a template may raise anything.
        return False
    return Chain(vocabulary, vocabulary.encode(prompt)).is_over
