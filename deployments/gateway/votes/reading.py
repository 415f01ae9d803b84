"""Read a sample as its client would get it: its thinking, its stop strings and its answer."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from deployments.adaptive.chain import Chain
from deployments.adaptive.reading.final import answer_of
from deployments.adaptive.reading.short import first_box
from deployments.adaptive.vocabulary import Vocabulary
from deployments.adaptive.votes.options import VoteOptions

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike


class Spent(NamedTuple):
    tokens: int = 0
    reasoning_tokens: int = 0

    def plus(self, other: Spent) -> Spent:
        return Spent(self.tokens + other.tokens, self.reasoning_tokens + other.reasoning_tokens)


class SampleText:
    def __init__(
        self,
        core: EngineCoreRequest,
        options: VoteOptions,
        tokenizer: TokenizerLike,
        vocabulary: Vocabulary,
    ) -> None:
        self._task, self._vocabulary, self._params = options.task, vocabulary, core.sampling_params
        self.chain = Chain(vocabulary, core.prompt_token_ids or (), has_tools=options.has_tools)
        self.stop_string: str | None = None
        """The one that ended the text. An engine does not look for them."""
        self._stop_finder = None
        if self._params.stop:
            self._stop_finder = IncrementalDetokenizer.from_new_request(tokenizer, core)

    def add(self, token_ids: list[int], ends_in_stop_token: bool) -> None:
        if finder := self._stop_finder:
            self.stop_string = finder.update(token_ids, ends_in_stop_token)
            token_ids = finder.output_token_ids[len(self.chain.token_ids) :]
        self.chain.extend(token_ids)

    @property
    def spent(self) -> Spent:
        chain = self.chain
        if not chain.has_markers or chain.start is None:
            return Spent(len(chain.token_ids))
        return Spent(len(chain.token_ids), self.end_of_thinking - chain.start)

    @property
    def end_of_thinking(self) -> int:
        """How many tokens come before the reply. All of them, while the thinking goes on."""
        chain = self.chain
        if not chain.has_markers or chain.start is None:
            return 0
        return len(chain.token_ids) if chain.end is None else chain.end

    def answer(self, has_run_out: bool, ends_in_stop_token: bool) -> str:
        """Empty if it has none. A reply that ran out of tokens counts only for a complete box."""
        text = self.reply(ends_in_stop_token)
        if has_run_out and not (self._task.kind == "short" and first_box(text)):
            return ""
        return answer_of(self._task.kind, text, self._task.tool_defaults)

    def reply(self, ends_in_stop_token: bool) -> str:
        """The text after the thinking, up to its stop string."""
        token_ids = self.chain.token_ids[self.chain.start_of_marker(self.end_of_thinking) :]
        text = self._vocabulary.decode(token_ids[:-1] if ends_in_stop_token else token_ids)
        if (stop := self.stop_string) is not None:
            before, found, _ = text.rpartition(stop)
            text = before + found if self._params.include_stop_str_in_output else before
        markers = self._vocabulary.markers
        return text.rpartition(markers.end)[2] if markers else text
