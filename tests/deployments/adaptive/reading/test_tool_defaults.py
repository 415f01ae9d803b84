"""Calls that differ only by an argument at its schema's default are the same call."""

import json

import pytest

from deployments.adaptive.config import AdaptiveSettings, resolve
from deployments.adaptive.drafts import DraftJudge
from deployments.adaptive.methods import WholeAnswer
from deployments.adaptive.reading.final import answer_of
from deployments.adaptive.reading.task import task_of
from deployments.adaptive.reading.tool_defaults import defaults_of

SCHEMA = {
    "type": "object",
    "required": ["city"],
    "properties": {
        "city": {"type": "string", "default": "Oslo"},
        "days": {"type": "number", "default": 1},
        "hourly": {"type": "boolean", "default": False},
        "fields": {"type": "array", "default": [1]},
        "note": {"default": None},
        "unit": {"type": "string", "description": "The default is 'C'."},
    },
}
SHAPES = {
    "chat": {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    "responses": {"type": "function", "name": "weather", "parameters": SCHEMA},
    "anthropic": {"name": "weather", "input_schema": SCHEMA},
}


def call(name="weather", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def read(reply, shape="chat"):
    return answer_of("tool_call", reply, task_of({"tools": [SHAPES[shape]]}).tool_defaults)


@pytest.mark.parametrize("shape", SHAPES)
def test_arguments_at_their_defaults_change_nothing(shape):
    spelled_out = call(city="Rome", days=1.0, hourly=False, fields=[1], note=None)
    assert read(spelled_out, shape) == '[{"arguments": {"city": "Rome"}, "name": "weather"}]'


@pytest.mark.parametrize(
    "arguments",
    [{"days": 2}, {"days": True}, {"hourly": 0}, {"fields": [True]}, {"unit": "C"}, {"days": "1"}],
)
def test_any_other_value_is_another_call(arguments):
    assert read(call(city="Rome", **arguments)) != read(call(city="Rome"))


def test_a_required_argument_and_another_tools_argument_always_count():
    assert read(call(city="Oslo")) != read(call())
    assert read(call("tides", days=1)) != read(call("tides"))


def test_a_call_with_its_name_before_its_arguments_is_read_likewise():
    written = "[TOOL_CALLS]weather[ARGS]"
    assert read(written + '{"days": 1, "city": "Rome"}') == 'weather[ARGS]{"city": "Rome"}'


def test_probes_and_drafts_read_calls_with_the_requests_defaults():
    body = {"tools": [SHAPES["chat"]], "adaptive_compute": {"kind": "tool_call"}}
    options = resolve(AdaptiveSettings(enabled=True), body, "model", True, task_of(body))
    reply, plain = call(city="Rome", days=1), read(call(city="Rome"))
    assert WholeAnswer(options).read(reply) == plain
    assert DraftJudge(options).verdict(reply).answer == plain


@pytest.mark.parametrize(
    "tools",
    [
        "weather",
        [None, 3, {"function": 3}, {"name": [], "parameters": SCHEMA}],
        [{"name": "a", "parameters": {"properties": {"x": 1}, "required": [[]]}}],
        [{"name": "a", "parameters": {"properties": {"x": {"default": [[1]]}}}}],
        [SHAPES["chat"], SHAPES["anthropic"]],
    ],
)
def test_invalid_nested_or_ambiguous_tools_give_no_defaults(tools):
    assert defaults_of(tools) == {}


def test_only_so_many_arguments_are_read():
    schema = {"properties": {str(n): {"default": n} for n in range(100)}}
    defaults = defaults_of([{"name": str(n), "parameters": schema} for n in range(1000)])
    assert 0 < sum(map(len, defaults.values())) <= 4096
