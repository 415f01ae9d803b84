"""A request's chain of thought: where in its output the thinking starts and ends."""

import re
from collections.abc import Iterable, Sequence

from deployments.adaptive.vocabulary import Vocabulary

ANSWER_CUE = "\n\nTherefore, the final answer is"
"""An exit inserts this where a marker does not end the thinking. The model completes it."""
_TOOL_CALL = "<tool_call>"
_CALL_TOKEN = re.compile("tool.?call", re.IGNORECASE)
_CODE_FENCE = "```"
_TAIL_CHARACTERS = 32


class Chain:
    """The output of one request so far, and which part of it is thinking.

    It includes the tokens that are still held back from the client. If the model has no thinking
    markers, all of the output counts as thinking.
    """

    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int], reads_past_code: bool = False
    ) -> None:
        self._reads_past_code = reads_past_code
        self._vocabulary = vocabulary
        self._tail = ""
        self._tail_size = _TAIL_CHARACTERS
        self._endings = [_TOOL_CALL]
        self.token_ids: list[int] = []
        self.start: int | None = 0
        """Where the thinking starts. None while the model has yet to open it."""
        self.end: int | None = None
        """The position of the token that ended the thinking, or showed that there is none."""
        self.is_over = False
        """Whether a probe is of no use now, as when the thinking has ended or turned to code."""
        self.has_markers = vocabulary.markers is not None
        if markers := vocabulary.markers:
            self._endings.append(markers.end)
            self._tail_size += max(len(markers.start), len(markers.end))
            turn = vocabulary.last_turn(prompt)
            opened, closed = turn.rfind(markers.start), turn.rfind(markers.end)
            self.start = 0 if opened > closed else None
            if closed > opened:
                self.end, self.is_over = 0, True

    def extend(self, token_ids: Iterable[int]) -> None:
        for token_id in token_ids:
            self.token_ids.append(token_id)
            if self.end is None:
                self._read(token_id)

    @property
    def thinking_tokens(self) -> int:
        """How long the thinking is so far. 0 unless it is going on."""
        return 0 if self.start is None or self.end is not None else len(self.token_ids) - self.start

    def is_thinking_at(self, position: int) -> bool:
        return not self.is_over and self.start is not None and position > self.start

    def is_between_markers(self, position: int) -> bool:
        """Whether the token at `position` is thinking, whatever the tokens after it are."""
        has_begun = self.has_markers and self.start is not None and position > self.start
        return has_begun and (self.end is None or position < self.end)

    def splits_character(self, position: int) -> bool:
        text = self._vocabulary.decode(self._tokens_before(position))
        return text.endswith("\N{REPLACEMENT CHARACTER}")

    def text_before(self, position: int) -> str:
        return "".join(map(self._vocabulary.piece, self._tokens_before(position)))

    def text_at(self, position: int) -> str:
        return self._vocabulary.piece(self.token_ids[position])

    def is_word(self, token_id: int) -> bool:
        return any(map(str.isalpha, self._vocabulary.piece(token_id)))

    def closing(self, position: int) -> list[int]:
        """The tokens that end the thinking at `position`."""
        markers = self._vocabulary.markers
        text = "\n" + markers.forced_end if markers else ANSWER_CUE
        if self.text_before(position).endswith("\n"):
            text = text.lstrip("\n")
        return self._vocabulary.encode_closing(text)

    def _tokens_before(self, position: int) -> list[int]:
        """The four tokens before `position`, which are enough to hold any UTF-8 character."""
        return self.token_ids[max(0, position - 4) : position]

    def _read(self, token_id: int) -> None:
        piece = self._vocabulary.piece(token_id)
        tail = self._tail = self._tail[-self._tail_size :] + piece
        is_control = token_id in self._vocabulary.boundaries
        self.is_over |= is_control or (_CODE_FENCE in tail and not self._reads_past_code)
        # Other control tokens, such as `<code>`, may just be mentioned in the thinking.
        leaves = is_control and (token_id == self._vocabulary.eos_id or _CALL_TOKEN.search(piece))
        if leaves or any(map(tail.__contains__, self._endings)):
            self._end_here()
        elif self.start is None and (markers := self._vocabulary.markers):
            # Only a marker that comes first opens the thinking. A later one is part of the answer.
            if tail.lstrip().startswith(markers.start):
                self.start = len(self.token_ids)
            elif not markers.start.startswith(tail.lstrip()):
                self._end_here()

    def _end_here(self) -> None:
        self.end, self.is_over = len(self.token_ids) - 1, True
