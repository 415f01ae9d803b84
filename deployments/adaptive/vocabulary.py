"""A model's thinking markers and control tokens."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from vllm.config import ReasoningConfig
    from vllm.tokenizers import TokenizerLike

    from deployments.adaptive.startup.families import Family

_TOOL_CALL = "<tool_call>"
_CALL_TOKEN = re.compile("tool.?call", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Markers:
    start: str
    end: str
    forced_end: str
    """The text that an exit inserts: `end`, perhaps inside a phrase that the operator set."""
    call_start: str | None = _TOOL_CALL
    """What begins a tool call, if that ends the thinking of a request with tools."""
    has_unknown_parser: bool = False
    """If so, the parser may end the thinking of any request at anything that looks like a call."""


@dataclass(frozen=True, slots=True)
class Endings:
    """What ends the thinking. A marker that has a token is only quoted if it is spelled out."""

    tokens: dict[int, str]
    texts: tuple[str, ...]


class Vocabulary:
    """What early exit needs to know about a model's tokens."""

    def __init__(
        self, tokenizer: TokenizerLike, markers: Markers | None, turn_ends: Iterable[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self.markers = markers
        self.piece = cache(lambda token_id: self.decode([token_id]))
        marker_text = markers.start + markers.end if markers else ""
        self.control_ids = _control_ids(tokenizer, markers)
        """The id of each control token, by its text."""
        self.boundaries = frozenset(
            id_ for text, id_ in self.control_ids.items() if text not in marker_text
        )
        """Control tokens other than the markers, such as a turn's start."""
        self.start_id = self.control_ids.get(markers.start) if markers else None
        self.end_id = self.control_ids.get(markers.end) if markers else None
        self.eos_id: int | None = tokenizer.eos_token_id
        self.turn_ends = frozenset(id_ for id_ in (self.eos_id, *turn_ends) if id_ is not None)
        """The tokens with which the model ends its turn. A client's stop tokens are not in it."""
        self.endings = cache(self._endings)

    @classmethod
    def of(
        cls,
        tokenizer: TokenizerLike,
        reasoning: ReasoningConfig | None,
        family: Family | None = None,
        turn_ends: Iterable[int] = (),
    ) -> Self:
        """`family` is that of the parser in `reasoning`, if it is a known one."""
        if reasoning is None or not reasoning.enabled:
            return cls(tokenizer, None, turn_ends)
        spell = partial(tokenizer.decode, skip_special_tokens=False)
        end = spell(reasoning.natural_reasoning_end_token_ids)
        forced_end = spell(reasoning.reasoning_end_token_ids)
        if reasoning.reasoning_end_str and end == forced_end:
            # No parser gave an end marker, so vLLM used the operator's `reasoning_end_str`. That
            # may have a phrase around the marker, which the model itself would not write.
            end = _without_phrase(end, _control_ids(tokenizer, None))
        markers = Markers(
            spell(reasoning.reasoning_start_token_ids),
            end,
            forced_end,
            call_start=family.call_start if family else _TOOL_CALL,
            has_unknown_parser=bool(reasoning.reasoning_parser) and family is None,
        )
        return cls(tokenizer, markers, turn_ends)

    def controls_in(self, text: str) -> set[int]:
        return {id_ for token, id_ in self.control_ids.items() if token in text}

    def is_marker(self, token_id: int) -> bool:
        return token_id in (self.start_id, self.end_id)

    def has_marker(self, text: str) -> bool:
        markers = self.markers
        return markers is not None and (markers.start in text or markers.end in text)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def encode_closing(self, text: str) -> list[int]:
        """Like `encode`, but the end marker always becomes its control token.

        Mistral's tokenizer never makes a control token out of text.
        """
        token_ids = self.encode(text)
        if self.markers is None or self.end_id is None or self.end_id in token_ids:
            return token_ids
        before, _, after = text.partition(self.markers.end)
        return [*self.encode(before), self.end_id, *self.encode(after)]

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(token_ids), skip_special_tokens=False)

    def last_turn(self, prompt: Sequence[int]) -> str:
        """The prompt after its last boundary token. Earlier markers belong to other turns."""
        turn = list(takewhile(lambda token_id: token_id not in self.boundaries, reversed(prompt)))
        return "".join(map(self.piece, reversed(turn)))

    def _endings(self, has_tools: bool) -> Endings:
        markers = self.markers
        texts = {markers.end} if markers else set()
        if markers is None or markers.has_unknown_parser:
            texts |= {_TOOL_CALL, *filter(_CALL_TOKEN.search, self.control_ids)}
        elif has_tools and markers.call_start:
            texts.add(markers.call_start)
        tokens = {self.control_ids[text]: text for text in texts & self.control_ids.keys()}
        return Endings(tokens, tuple(texts - self.control_ids.keys()))


def _control_ids(tokenizer: TokenizerLike, markers: Markers | None) -> dict[str, int]:
    # Mistral's tokenizer has no added tokens, and lists its control tokens as special ones.
    special = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False))
    added = special | tokenizer.get_added_vocab()
    control_ids = {text: id_ for text, id_ in added.items() if text.startswith(("<", "["))}
    for marker in {markers.start, markers.end} - control_ids.keys() if markers else ():
        if (id_ := tokenizer.get_vocab().get(marker)) is not None:
            control_ids[marker] = id_
    return control_ids


def _without_phrase(text: str, control_tokens: Iterable[str]) -> str:
    """`text` from its first control token to its last, or all of it if it holds none."""
    held = [token for token in control_tokens if token in text]
    start = min((text.find(token) for token in held), default=0)
    stop = max((text.rfind(token) + len(token) for token in held), default=len(text))
    return text[start:stop]
