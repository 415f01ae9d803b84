"""Keep the cost of a chunk from growing with the chain of thought before it.

For each chunk, vLLM's parser for R1 searches all the earlier tokens for its two markers, three
times over: most of a millisecond at 16,000 tokens. It needs only the markers. With running usage,
as on `/v1/messages`, it also counts the thinking from its start. There is no hook for either.
"""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import vllm
from vllm.parser.abstract_parser import DelegatingParser
from vllm.reasoning.deepseek_r1_reasoning_parser import DeepSeekR1ReasoningParser

from thinkserve.release import versions

_parse_delta = DelegatingParser.parse_delta
_count = DeepSeekR1ReasoningParser.count_reasoning_tokens
_MOST_TOKENS_KEPT = 32


def read_only_new_tokens() -> None:
    versions.require_vllm(vllm.__version__)
    DelegatingParser.parse_delta = _parse_and_forget
    DeepSeekR1ReasoningParser.count_reasoning_tokens = _count_on


@wraps(_parse_delta)
def _parse_and_forget(self: DelegatingParser, *args: Any, **kwargs: Any) -> Any:
    message, state = _parse_delta(self, *args, **kwargs), self._stream_state
    if len(state.previous_token_ids) > _MOST_TOKENS_KEPT and not state.tool_call_text_started:
        # The parser for DeepSeek V3 holds R1's, while it thinks.
        parser = getattr(self._reasoning_parser, "_parser", self._reasoning_parser)
        if type(parser) is DeepSeekR1ReasoningParser:
            markers = parser.start_token_id, parser.end_token_id
            state.previous_token_ids = [m for m in markers if m in state.previous_token_ids]
    return message


def _count_on(self: DeepSeekR1ReasoningParser, token_ids: Sequence[int]) -> int:
    """Go on from the last count, if `token_ids` go on from where that ended."""
    seen, ending, opened, count = getattr(self, "_counted", (0, (), 0, 0))
    if seen < _MOST_TOKENS_KEPT or token_ids[seen - _MOST_TOKENS_KEPT : seen] != ending:
        seen = opened = count = 0
    new = [self.start_token_id] * opened + list(token_ids[seen:])
    count, opened = count + _count(self, new), 0
    for token_id in new:
        opened = max(
            0, opened + (token_id == self.start_token_id) - (token_id == self.end_token_id)
        )
    self._counted = len(token_ids), token_ids[-_MOST_TOKENS_KEPT:], opened, count
    return count
