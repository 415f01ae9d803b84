"""A request's chain of thought: where in its output the thinking starts and ends."""

import re
from collections.abc import Iterable, Sequence

from deployments.adaptive.vocabulary import Markers, Vocabulary

ANSWER_CUE = "\n\nTherefore, the final answer is"
"""An exit inserts this where a marker does not end the thinking. The model completes it."""
_CODE_FENCE = "```"
_TAIL_CHARACTERS = 32
_ROLES = ("assistant", "model")
_MID_SENTENCE = re.compile(r"""(?:[`'"]|\w )\Z""")


class Chain:
    """The output of one request so far, and which part of it is thinking.

    It includes the tokens that are still held back from the client. If the model has no thinking
    markers, all of the output counts as thinking.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        reads_past_code: bool = False,
        has_tools: bool = False,
        has_format: bool = False,
    ) -> None:
        self._reads_past_code = reads_past_code
        self._vocabulary = vocabulary
        self._tail = ""
        self._tail_size = _TAIL_CHARACTERS
        self._endings = vocabulary.endings(has_tools)
        self._lead = ""
        """The output before the thinking, from its last control token on."""
        self._roles: tuple[str, ...] = ()
        self.token_ids: list[int] = []
        self.start: int | None = 0
        """Where the thinking starts. None while the model has yet to open it."""
        self.end: int | None = None
        """The position of the token that ended the thinking, or showed that there is none."""
        self.is_over = False
        """Whether a probe is of no use now, as when the thinking has ended or turned to code."""
        self.has_markers = vocabulary.markers is not None
        self.may_begin_answer = not (has_tools or has_format)
        """Whether an exit may put words in the answer. They would spoil a call or an object."""
        if markers := vocabulary.markers:
            self._tail_size += max(len(markers.start), len(markers.end))
            turn = vocabulary.last_turn(prompt)
            self.start = 0 if _leaves_thinking_open(turn, markers) else None
            if self.start is None and markers.end in turn:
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

    @property
    def lacks_answer(self) -> bool:
        """Whether the model has ended its turn inside its thinking, or straight after it."""
        vocabulary, last = self._vocabulary, len(self.token_ids) - 1
        if (
            self.start is None
            or self.end is None
            or self.token_ids[last] not in vocabulary.turn_ends
        ):
            return False
        said = (vocabulary.piece(self.token_ids[i]).strip() for i in range(self.end + 1, last))
        return not self.ends_in_call and not any(said)

    @property
    def ends_in_call(self) -> bool:
        markers = self._vocabulary.markers
        if self.end is None or markers is None or markers.call_start is None:
            return False
        return self._tail.rstrip().endswith(markers.call_start)

    def start_of_marker(self, end: int) -> int:
        """Where the marker begins whose last token is at `end`. It may take several tokens."""
        for marker in self._endings.texts:
            for start in reversed(range(max(0, end - len(marker)), end + 1)):
                if marker in self._vocabulary.decode(self.token_ids[start : end + 1]):
                    return start
        return end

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
        """The tokens that end the thinking at `position`. None are needed if it is not open."""
        markers = self._vocabulary.markers
        if markers and self.end is not None and (self.start is None or position > self.end):
            return []
        text = "\n" + markers.forced_end if markers else ANSWER_CUE
        if markers and not self.may_begin_answer:
            text = text.partition(markers.end)[0] + markers.end
        if self.text_before(position).endswith("\n"):
            text = text.lstrip("\n")
        return self._vocabulary.encode_closing(text)

    def _tokens_before(self, position: int) -> list[int]:
        """The four tokens before `position`, which are enough to hold any UTF-8 character."""
        return self.token_ids[max(0, position - 4) : position]

    def _read(self, token_id: int) -> None:
        vocabulary, endings = self._vocabulary, self._endings
        tail = self._tail = self._tail[-self._tail_size :] + vocabulary.piece(token_id)
        self.is_over |= _CODE_FENCE in tail and not self._reads_past_code
        is_ending = token_id in endings.tokens or token_id in vocabulary.turn_ends
        if is_ending or any(map(tail.__contains__, endings.texts)):
            self._end_here()
        elif vocabulary.markers is None:
            self.is_over |= token_id in vocabulary.boundaries
        elif self.start is None:
            self._look_for_start(token_id, vocabulary.markers.start)

    def _look_for_start(self, token_id: int, marker: str) -> None:
        """Only a marker that comes first opens the thinking. A later one is part of the answer."""
        vocabulary = self._vocabulary
        if token_id in vocabulary.boundaries:
            # With no generation prompt, the model writes the header of its turn itself.
            self._lead, self._roles = "", _ROLES
            return
        lead = self._lead = (self._lead + vocabulary.piece(token_id)).lstrip()
        is_text = vocabulary.start_id is None
        if lead.rstrip() in self._roles:
            self._lead, self._roles = "", ()
        elif lead.startswith(marker) and (is_text or token_id == vocabulary.start_id):
            self.start = len(self.token_ids)
        elif not any(each.startswith(lead) for each in (marker, *self._roles)):
            self._end_here()

    def _end_here(self) -> None:
        self.end, self.is_over = len(self.token_ids) - 1, True


def _leaves_thinking_open(turn: str, markers: Markers) -> bool:
    """`turn` may hold the start of a reply, which may merely mention the opening marker."""
    before, opened, after = turn.rpartition(markers.end)[2].partition(markers.start)
    return bool(opened) and not (after.strip() and _MID_SENTENCE.search(before))
