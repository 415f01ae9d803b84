import json
from unittest.mock import patch

import pytest
from fastapi.exceptions import RequestValidationError
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from deployments.gateway.config import MAX_NESTING, GatewaySettings
from deployments.gateway.http.body import shape
from deployments.gateway.http.body.shape import Shape, TooLarge
from deployments.gateway.http.body.validator import RequestValidator

TRICKY_TEXT = st.text('[]{}",:\\ a', max_size=40)
SEEDED = settings(derandomize=True, max_examples=60, deadline=None)


def fits(value, piece_bytes, **limits):
    try:
        with patch.object(shape, "_PIECE_BYTES", piece_bytes):
            Shape(GatewaySettings(**limits)).add(json.dumps(value).encode())
    except TooLarge:
        return False
    return True


@SEEDED
@given(st.integers(MAX_NESTING - 2, MAX_NESTING + 2), TRICKY_TEXT, st.integers(7, 200))
def test_nesting_counts_brackets_outside_strings_only(depth, text, piece_bytes):
    value = text
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    assert fits(value, piece_bytes) == (depth <= MAX_NESTING)


@SEEDED
@given(st.integers(-1, 1), TRICKY_TEXT, st.integers(50, 200))
def test_the_counts_are_exact_wherever_the_pieces_are_cut(over, text, piece_bytes):
    assert fits([text] * (1024 + over), piece_bytes, max_body_values=1024) == (over <= 0)
    assert fits([{text: text}] * (127 + over), piece_bytes, max_body_objects=128) == (over <= 0)
    keys = {f"{text}{number}": 0 for number in range(5 * 128 + over)}
    assert fits(keys, piece_bytes, max_body_objects=128) == (over <= 0)


def test_the_number_of_errors_does_not_grow_with_the_number_of_bad_messages():
    def errors(count):
        with pytest.raises(RequestValidationError) as raised:
            validator.validate({"messages": [{"role": "user", "content": 5}] * count})
        return len(raised.value.errors())

    validator = RequestValidator(ChatCompletionRequest)
    with pytest.raises(ValidationError) as one_message:
        ChatCompletionRequest(messages=[{"role": "user", "content": 5}])
    assert errors(1000) == errors(1) == one_message.value.error_count()


def test_a_valid_request_comes_out_as_pydantic_itself_makes_it():
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    body = {
        "messages": [
            {"role": "user", "content": "a"},
            {"role": "assistant", "tool_calls": [call], "reasoning_content": "b"},
            {"role": "tool", "tool_call_id": "c", "content": "d"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"a": [1]}}}],
        "vllm_xargs": {"a": ["1", 1, 1.5]},
        "request_id": "r",
        "adaptive_compute": True,
    }
    ours = RequestValidator(ChatCompletionRequest).validate(json.loads(json.dumps(body)))
    assert ours == ChatCompletionRequest.model_validate(body)
