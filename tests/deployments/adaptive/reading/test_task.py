import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.adaptive.reading.task import Task, task_in, task_of
from tests.support.data import shared_data
from thinkserve.bench.common.problems import load_problems

TOOLS = [{"type": "function", "function": {"name": "f"}}]
POEM = "Write a poem about snow."


def chat(*texts):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": t} for i, t in enumerate(texts)]}


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (chat(POEM) | {"tools": TOOLS}, "tool_call"),
        (chat(POEM) | {"tools": TOOLS, "tool_choice": "none"}, "open"),
        (chat(POEM) | {"tools": TOOLS, "tool_choice": {"type": "none"}}, "open"),
        (chat(POEM) | {"response_format": {"type": "json_object"}}, "json"),
        (chat(POEM) | {"response_format": {"type": "text"}}, "open"),
        (chat(POEM) | {"structured_outputs": {"json": {"type": "object"}}}, "json"),
        (chat(POEM) | {"structured_outputs": {"choice": ["a", "b"]}}, "short"),
        ({"input": POEM, "text": {"format": {"type": "json_schema"}}}, "json"),
        (chat(POEM) | {"output_config": {"format": {"type": "json_schema"}}}, "json"),
        ({"input": POEM}, "open"),
        ({"input": [{"role": "user", "content": [{"type": "input_text", "text": POEM}]}]}, "open"),
        (chat(POEM, "Snow falls.", "How many words is that?"), "short"),
        ({"prompt": [1, 2, 3]}, "short"),
    ],
)
def test_the_body_says_what_kind_of_answer_is_wanted(body, kind):
    assert task_of(body).kind == kind


@pytest.mark.parametrize(
    "text",
    [
        "Write the function, and say what it returns for 30",
        "What is 17 * 23? Then write a haiku about it. Put the number in \\boxed{}.",
        "I want you to write a fib function. What does it return for 30?",
        "First write the function. Say what it returns for 30.",
        "- **Write** the function\n- Say what it returns for 30",
        "I need a Python function for this. What does it return for 30?",
        "1. Compute the mean. 2. Compute the variance.",
        "What is the mean and what is the variance?",
        "How far is it? How long does it take?",
        "(a) Find the radius. (b) Find the area.",
        "Prove that the sum is even.",
        "Can you explain the result of 7 % 3?",
        "Here is a log.\n" + "line 17: ok\n" * 5000 + "Summarize it.",
    ],
)
def test_requests_for_text_or_for_several_things_are_open(text):
    assert task_in(text).kind == "open"


@pytest.mark.parametrize(
    "text",
    [
        "What is 1/3 + 1/4? Write your answer as a fraction, and explain your reasoning.",
        "Is 91 prime?",
        "Which is a fruit? (a) apple (b) rock",
        "Explain who 'he' is.\nOptions:\n(A) The cook\n(B) The guest",
        "```python\n# Write the sum, and say why?\ndef f(): return 1\n```\nWhat does f() return?",
    ],
)
def test_one_question_with_a_short_answer_is_short(text):
    assert task_in(text).kind == "short"


@pytest.mark.parametrize("name", ["code", "chat"])
def test_every_example_prompt_is_open(name):
    path = Path(__file__).parents[4] / "examples" / "prompts" / f"{name}.jsonl"
    assert {problem.kind for problem in load_problems(str(path))} == {"open"}


@pytest.mark.parametrize(
    "name",
    ["math500/math500.jsonl", "gsm8k/test.jsonl", "cruxeval/cruxeval.jsonl", "bbh/navigate.json"],
)
def test_published_questions_keep_their_exits(name):
    kinds = [problem.kind for problem in load_problems(str(shared_data(name)))]
    assert kinds.count("short") > 0.99 * len(kinds)


KEYS = st.sampled_from(
    [
        "messages",
        "input",
        "role",
        "content",
        "text",
        "tools",
        "tool_choice",
        "type",
        "format",
        "response_format",
    ]
)
ANY_JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["user", "none", POEM]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=10,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.dictionaries(KEYS, ANY_JSON, max_size=4))
def test_a_body_that_is_yet_to_be_refused_is_read_and_left_unchanged(body):
    before = json.dumps(body)
    assert isinstance(task_of(body), Task)
    assert json.dumps(body) == before
