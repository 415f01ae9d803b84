"""A model's thinking markers and control tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from vllm.config import ReasoningConfig
    from vllm.tokenizers import TokenizerLike


@dataclass(frozen=True, slots=True)
class Markers:
    start: str
    end: str
    forced_end: str
    """What closes the thinking from outside: `end`, perhaps after a phrase of the operator's."""


class Vocabulary:
    """The little that the loop needs to know about a model's tokens."""

    def __init__(self, tokenizer: TokenizerLike, markers: Markers | None) -> None:
        self._tokenizer = tokenizer
        self.markers = markers
        self.piece = cache(lambda token_id: self.decode([token_id]))
        marker_text = markers.start + markers.end if markers else ""
        added = {text: id_ for text, id_ in tokenizer.get_added_vocab().items() if text[0] in "<["}
        self.boundaries = frozenset(id_ for text, id_ in added.items() if text not in marker_text)
        """Control tokens, as start a turn or a tool call. No thinking runs across one."""
        self.end_id = added.get(markers.end) if markers else None
        self.eos_id: int | None = tokenizer.eos_token_id

    @classmethod
    def of(cls, tokenizer: TokenizerLike, reasoning: ReasoningConfig | None) -> Self:
        if reasoning is None or not reasoning.enabled:
            return cls(tokenizer, None)
        spell = partial(tokenizer.decode, skip_special_tokens=False)
        markers = Markers(
            start=spell(reasoning.reasoning_start_token_ids),
            end=spell(reasoning.natural_reasoning_end_token_ids),
            forced_end=spell(reasoning.reasoning_end_token_ids),
        )
        return cls(tokenizer, markers)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(token_ids), skip_special_tokens=False)

    def last_turn(self, prompt: Sequence[int]) -> str:
        """The prompt after its last control token. Markers before that are only quoted."""
        turn = list(takewhile(lambda token_id: token_id not in self.boundaries, reversed(prompt)))
        return "".join(map(self.piece, reversed(turn)))
