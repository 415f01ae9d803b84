"""Make vLLM's reasoning parser find the thinking where early exit finds it.

Left alone, most parsers take a reply for reasoning even if nothing opened the thinking, end the
thinking at a tool call that is only quoted, and read a whole reply differently from a stream. They
still do the parsing here: they are told where it starts, and kept from seeing what is quoted.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from vllm.config import VllmConfig
from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.abstract_parser import DelegatingParser
from vllm.tokenizers import cached_tokenizer_from_config

from deployments.adaptive.chain import Chain
from deployments.adaptive.startup import obstacles
from deployments.adaptive.startup.families import Family, family_by_parser
from deployments.adaptive.startup.served_vocabulary import served_vocabulary
from deployments.adaptive.vocabulary import Markers, Vocabulary
from deployments.gateway.openai.request_context import current_context
from deployments.patches import parser_class

_MASK = "\ufdd0"
"""Unicode keeps this code point for a program's own use. It breaks up a quoted marker."""
_Chunk = tuple[str, list[int]]


def install(state: Any, config: VllmConfig, early_exit_is_on: bool) -> None:
    """Extend the parsers. With early exit off, only the requests that ask for it are affected."""
    family = family_by_parser(config.structured_outputs_config.reasoning_parser)
    if family is None or (tokenizer := cached_tokenizer_from_config(config.model_config)) is None:
        return
    vocabulary = served_vocabulary(tokenizer, config)
    if vocabulary.markers is None or obstacles.unusable_markers(vocabulary):
        return
    members = {
        "vocabulary": vocabulary,
        "markers": vocabulary.markers,
        "family": family,
        "is_wanted": staticmethod(lambda: early_exit_is_on or _asks_for_early_exit()),
    }
    parser_class.extend_parsers(state, ThinkingParser, members)


class ThinkingParser(DelegatingParser):
    """Goes before the class that vLLM composes of a reasoning parser and a tool parser."""

    vocabulary: ClassVar[Vocabulary]
    markers: ClassVar[Markers]
    family: ClassVar[Family]
    is_wanted: ClassVar[Callable[[], bool]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start_ids = self._ids_of(self.markers.start)
        # A request that switches thinking off gets a parser for which no marker opens it.
        self._applies = type(self).is_wanted() and not self.is_reasoning_end(self._start_ids)
        self._prompt: Sequence[int] | None = None
        self._is_all_answer = False
        self._chain: Chain | None = None
        self._held: list[_Chunk] = []
        self._has_begun = not self._applies

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        super().set_prompt_token_ids(prompt_token_ids)
        self._prompt = prompt_token_ids

    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> tuple[str | None, str | None, Any]:
        text, token_ids, start = model_output, model_output_token_ids, self.markers.start
        if not self._applies or self._prompt is None:
            return super().parse(text, request, enable_auto_tools, token_ids)
        chain = self._new_chain(self._prompt, request)
        is_closed_by_prompt = chain.is_over
        _read_opening(chain, token_ids)
        if chain.start is None:
            # A model that closes thinking which it never opened did think. A stream cannot wait
            # to see that, but here it is known.
            has_thought = self.markers.end in text.partition(start)[0] and not is_closed_by_prompt
            self._is_all_answer = self.family.starts_in_reasoning and not has_thought
            return super().parse(text, request, enable_auto_tools, token_ids)

        self._is_all_answer = False
        text = self._mask_quotes(text, token_ids, chain, _has_tools(request))
        reasoning, content, calls = super().parse(text, request, enable_auto_tools, token_ids)
        return reasoning and reasoning.replace(_MASK, ""), content, calls

    def extract_reasoning(self, model_output: str, request: Any) -> tuple[str | None, str | None]:
        if self._is_all_answer:
            return None, model_output
        return super().extract_reasoning(model_output, request)

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        is_answer = self._is_all_answer or self._held
        return 0 if is_answer else super().count_reasoning_tokens(token_ids)

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        parse = super().parse_delta
        if self._has_begun or (prompt := prompt_token_ids or self._prompt) is None:
            return parse(delta_text, delta_token_ids, request, prompt_token_ids, finished=finished)

        # White space may come before the opening marker, so it is held until something follows.
        chain = self._chain = self._chain or self._new_chain(prompt, request)
        _read_opening(chain, delta_token_ids)
        if chain.start is None and chain.end is None and not finished:
            self._held.append((delta_text, delta_token_ids))
            return None

        *earlier, last = [
            *self._begin_stream(chain, prompt),
            *self._held,
            *self._split_at_start(delta_text, delta_token_ids),
        ]
        self._has_begun, self._held = True, []
        messages = [parse(*delta, request, finished=False) for delta in earlier]
        return _joined([*messages, parse(*last, request, finished=finished)])

    def _begin_stream(self, chain: Chain, prompt: Sequence[int]) -> list[_Chunk]:
        """The marker that puts the parser in the right state, if it needs one."""
        self.set_prompt_token_ids(prompt)
        # Some parsers would take a marker of an earlier turn for the end of this turn's thinking.
        parser_class.skip_prompt_check(self)
        self._is_all_answer = chain.start is None and self.family.starts_in_reasoning
        if chain.start == 0:
            return [(self.markers.start, self._start_ids)]
        if self._is_all_answer or (chain.start is None and self.is_reasoning_end(list(prompt))):
            return [(self.markers.end, self._ids_of(self.markers.end))]
        return []

    def _split_at_start(self, text: str, token_ids: list[int]) -> list[_Chunk]:
        """R1's parser drops the opening marker only from a chunk that holds nothing else."""
        before, marker, after = text.partition(self.markers.start)
        if not marker or (start_id := self.vocabulary.start_id) not in token_ids:
            return [(text, token_ids)]
        at = token_ids.index(start_id)
        chunks = (before, token_ids[:at]), (marker, [start_id]), (after, token_ids[at + 1 :])
        return [chunk for chunk in chunks if any(chunk)]

    def _new_chain(self, prompt: Sequence[int], request: Any) -> Chain:
        if not (has_tools := _has_tools(request)):
            parser_class.think_past_calls(self.reasoning_parser)
        if _is_bound_from_the_start(request):
            prompt = ()  # The model cannot think, even if the prompt has opened the thinking.
        return Chain(self.vocabulary, prompt, has_tools=has_tools)

    def _mask_quotes(
        self, text: str, token_ids: Sequence[int], chain: Chain, has_tools: bool
    ) -> str:
        """`text` with an opening marker, and with the markers that its thinking quotes broken up.

        A whole reply is parsed as text, in which a marker that is spelled out would count.
        """
        start, endings = self.markers.start, self.vocabulary.endings(has_tools).tokens
        opening = ""
        if chain.start or text.lstrip().startswith(start):
            lead, opened, rest = text.partition(start)
            opening, text = (lead + opened, rest) if opened else ("", text)
        for token_id, marker in [(self.vocabulary.start_id, start), *endings.items()]:
            written = opening.count(marker)
            if token_id is not None and written + text.count(marker) > token_ids.count(token_id):
                end = next((i for i, each in enumerate(token_ids) if each in endings), None)
                quotes = self.vocabulary.decode(token_ids[:end]).count(marker) - written
                text = text.replace(marker, marker[0] + _MASK + marker[1:], quotes)
        return (opening or start) + text

    def _ids_of(self, marker: str) -> list[int]:
        token_id = self.vocabulary.control_ids.get(marker)
        return self.vocabulary.encode(marker) if token_id is None else [token_id]


def _asks_for_early_exit() -> bool:
    return current_context().has_reports


def _has_tools(request: Any) -> bool:
    return bool(request.tools) and request.tool_choice != "none"


def _is_bound_from_the_start(request: Any) -> bool:
    """For a chat that wants no reasoning back, vLLM applies a format from the first token."""
    if request.include_reasoning or not isinstance(request, ChatCompletionRequest):
        return False
    grammar = request.extract_structured_outputs()
    return bool(grammar) and (
        grammar.json is not None or bool(grammar.json_object or grammar.choice)
    )


def _read_opening(chain: Chain, token_ids: Sequence[int]) -> None:
    """Extend `chain` only until it shows whether there is thinking."""
    for token_id in token_ids:
        if chain.start is not None or chain.end is not None:
            break
        chain.extend([token_id])


def _joined(messages: list[DeltaMessage | None]) -> DeltaMessage | None:
    """A tool call is in the last message, if in any."""
    if not (said := [message for message in messages if message]):
        return None
    for name in ("reasoning", "content"):
        if text := "".join(getattr(message, name) or "" for message in said):
            setattr(said[-1], name, text)
    return said[-1]
