"""An estimate of which prompt prefixes a rank has in its cache. It holds hashes, and no tokens."""

import zlib
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

MAX_KEYS = 8192
"""For each rank, which takes about 2 MB. They stand for up to two million tokens."""

# Short steps at first tell short chats apart. Long ones later keep a long prompt quick to hash.
_FIRST_ENDS = (
    *range(0, 128, 16),
    *range(128, 256, 32),
    *range(256, 512, 64),
    *range(512, 1024, 128),
)
_LAST_STEP = 256


@dataclass(frozen=True, slots=True)
class PromptKeys:
    prefixes: tuple[int, ...]
    """A hash of the prompt up to each of `prefix_length(1)`, `prefix_length(2)` and so on."""
    whole: int


def prefix_length(keys: int) -> int:
    """The tokens that a prompt's first `keys` keys cover."""
    beyond = keys - len(_FIRST_ENDS)
    return _FIRST_ENDS[keys] if beyond < 0 else 1024 + beyond * _LAST_STEP


def keys_of(token_ids: Sequence[int], cache_salt: str | None, adapter: int | None) -> PromptKeys:
    """Hash a prompt's prefixes.

    Python's hash of integers, unlike that of text, is the same in every process.
    """
    tokens = tuple(token_ids)
    ends = [end for end in _FIRST_ENDS if end <= len(tokens)]
    ends += range(1024, len(tokens) + 1, _LAST_STEP)
    key = zlib.crc32(ascii((cache_salt, adapter)).encode())
    prefixes = [key := hash((key, tokens[start:end])) for start, end in pairwise(ends)]
    return PromptKeys(tuple(prefixes), whole=hash((key, tokens[ends[-1] :])))


@dataclass(frozen=True, slots=True)
class Match:
    tokens: int = 0
    prompts: int = 1
    """How many different prompts have had this prefix. A system prompt has many."""


NO_MATCH = Match()


class PrefixIndex:
    """The prefixes in one rank's cache. Like that cache, it drops the least recently used."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity_tokens = capacity_tokens
        self._tokens = 0
        self._entries: OrderedDict[int, tuple[int, int]] = OrderedDict()
        """For each key, the tokens that it adds to the key before it, and `Match.prompts`."""

    def match(self, keys: PromptKeys) -> Match:
        entries, prefixes = self._entries, keys.prefixes
        if not prefixes or prefixes[0] not in entries:
            return NO_MATCH
        found = bisect_left(prefixes, True, key=lambda key: key not in entries)
        return Match(prefix_length(found), entries[prefixes[found - 1]][1])

    def add(self, keys: PromptKeys) -> None:
        """The prompt's end is added first, so that no key outlives the ones before it."""
        is_new = keys.whole not in self._entries
        self._touch(keys.whole, 0, is_new)
        for index in reversed(range(len(keys.prefixes))):
            tokens = prefix_length(index + 1) - prefix_length(index)
            self._touch(keys.prefixes[index], tokens, is_new)
        while self._tokens > self._capacity_tokens or len(self._entries) > MAX_KEYS:
            _, (tokens, _) = self._entries.popitem(last=False)
            self._tokens -= tokens

    def _touch(self, key: int, tokens: int, is_new_prompt: bool) -> None:
        known_tokens, prompts = self._entries.pop(key, (0, 0))
        self._entries[key] = tokens, max(1, prompts + is_new_prompt)
        self._tokens += tokens - known_tokens
