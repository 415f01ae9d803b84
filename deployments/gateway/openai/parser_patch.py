"""Keep the cost of a chunk from growing with the chain of thought before it.

For each chunk, vLLM's parser for R1 searches all the earlier tokens for its two markers, three
times over: most of a millisecond at 16,000 tokens. It needs only the markers, and has no hook.
"""

from functools import wraps
from typing import Any

import vllm
from vllm.parser.abstract_parser import DelegatingParser
from vllm.reasoning.deepseek_r1_reasoning_parser import DeepSeekR1ReasoningParser

from thinkserve.release import versions

_parse_delta = DelegatingParser.parse_delta
_MOST_TOKENS_KEPT = 32


def forget_tokens_that_are_not_markers() -> None:
    if problem := versions.mismatch("vllm", vllm.__version__):
        raise RuntimeError(problem)
    DelegatingParser.parse_delta = _parse_and_forget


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
