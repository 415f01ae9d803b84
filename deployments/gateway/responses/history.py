"""Pack what a follow-up needs of a response: its input messages and its output.

Pickle reads and writes through Python here, a frame at a time, so a thread lets go of the GIL.
"""

import io
import pickle
from collections.abc import Iterator
from typing import Any

from openai.types.responses import ResponseOutputMessage, ResponseReasoningItem

from deployments.gateway.responses.record import in_pieces


def pack(messages: list[Any], output: list[Any]) -> list[bytes]:
    """A later prompt holds neither the reasoning nor the logprobs, which may be most of it."""
    kept = [_without_logprobs(x) for x in output if not isinstance(x, ResponseReasoningItem)]
    _Pickler(written := _Writer(), pickle.HIGHEST_PROTOCOL).dump((messages, kept))
    return written.pieces


def unpack(pieces: list[bytes]) -> tuple[list[Any], list[Any]]:
    """`pieces` must come from `pack`, on this Gateway or over a link."""
    return pickle.load(io.BufferedReader(_Reader(pieces)))


def _without_logprobs(item: Any) -> Any:
    if not isinstance(item, ResponseOutputMessage):
        return item
    content = [each.model_copy(update={"logprobs": None}) for each in item.content]
    return item.model_copy(update={"content": content})


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pydantic validates a field that is an `Iterable` into an iterator of its own."""
        return (list, (list(value),)) if isinstance(value, Iterator) else NotImplemented


class _Writer:
    def __init__(self) -> None:
        self.pieces: list[bytes] = []

    def write(self, data: bytes) -> None:
        self.pieces += in_pieces([bytes(data)])


class _Reader(io.RawIOBase):
    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces, self._current = iter(pieces), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._current.readinto(buffer):
            return count
        self._current = io.BytesIO(next(self._pieces, b""))
        return self._current.readinto(buffer)
