"""Pack what a follow-up needs of a response: its input messages and its output.

Pickle reads and writes through Python here, a frame at a time, so a thread lets go of the GIL.
"""

import io
import pickle
from collections.abc import Iterator
from typing import Any

from openai.types.responses import ResponseOutputMessage, ResponseReasoningItem
from vllm.entrypoints.openai.responses.utils import construct_chat_messages_with_tool_call
from vllm.exceptions import VLLMValidationError

from deployments.gateway.config import GatewaySettings
from deployments.gateway.http.body import fields
from deployments.gateway.responses.record import in_pieces

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_PREVIOUS = "previous_response_id"


def pack(messages: list[Any], output: list[Any]) -> list[bytes]:
    """A later prompt holds neither the reasoning nor the logprobs, which may be most of it.

    Tool calls are the exception. vLLM would leave them out, so they join the messages here, with
    the reasoning that led to them. For gpt-oss, whose messages are no dicts, vLLM does that itself.
    """
    if any(each.type in _CALLS for each in output) and type(messages[0]) is dict:
        said = [each for each in output if each.type in (*_CALLS, "reasoning", "message")]
        messages, output = [*messages, *construct_chat_messages_with_tool_call(said)], []
    kept = [_without_logprobs(x) for x in output if not isinstance(x, ResponseReasoningItem)]
    _Pickler(written := _Writer(), pickle.HIGHEST_PROTOCOL).dump((messages, kept))
    return written.pieces


def unpack(pieces: list[bytes], limits: GatewaySettings) -> tuple[list[Any], list[Any]]:
    """`pieces` must come from `pack`, on this Gateway or over a link.

    A history is held to a request's limits, as it costs as much to tokenize. With `truncation`,
    nothing else would keep it from growing.
    """
    if sum(map(len, pieces)) > (limit := limits.max_body_bytes):
        message = f"The previous response's conversation is over {limit} bytes"
        raise VLLMValidationError(f"{message} (gateway.max_body_bytes).", parameter=_PREVIOUS)
    messages, output = pickle.load(io.BufferedReader(_Reader(pieces)))
    as_dicts = [each if type(each) is dict else each.to_dict() for each in messages]
    fields.check_conversation(_PREVIOUS, as_dicts, limits)
    return messages, output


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
