"""Notice thinking that repeats itself word for word, in constant time and memory for each token.

As in LZ77, a small table holds where each run of 16 tokens last occurred. A run that is found there
suggests a period, which is followed for as long as each token equals the one a period earlier.
"""

from array import array
from collections.abc import Callable, Sequence

COPIES = 4
SHORTEST_LOOP, SHORTEST_LOOP_OF_NO_WORDS = 256, 4096
"""In tokens. A matrix of zeros has a short period too, but it ends."""

_SLOT_BITS = 12
_MULTIPLIER = 0x9E3779B97F4A7C15
_64_BITS = 2**64 - 1


class Repetition:
    def __init__(self, is_word: Callable[[int], bool] = lambda token_id: True) -> None:
        self._is_word = is_word
        self._last_seen = array("I", bytes(4 << _SLOT_BITS))
        self._read = self._hash = self._period = self._matched = 0
        self._has_words = False

    def find(self, token_ids: Sequence[int]) -> int | None:
        """How many tokens it takes to show a loop, if there is one. Only new tokens are read."""
        for position in range(self._read, len(token_ids)):
            token = token_ids[position]
            self._read = position + 1
            # Each shift is 4 bits, so a token has left the hash after 16 more.
            self._hash = ((self._hash << 4) ^ (token * _MULTIPLIER)) & _64_BITS
            slot = (self._hash * _MULTIPLIER & _64_BITS) >> (64 - _SLOT_BITS)
            if self._period and token == token_ids[position - self._period]:
                self._matched += 1
                self._has_words = self._has_words or self._is_word(token)
                shortest = SHORTEST_LOOP if self._has_words else SHORTEST_LOOP_OF_NO_WORDS
                if self._period + self._matched >= max(COPIES * self._period, shortest):
                    return self._read
            else:
                earlier = self._last_seen[slot]
                self._period, self._matched = earlier and position - earlier, 0
                self._has_words = False
            self._last_seen[slot] = position
        return None
