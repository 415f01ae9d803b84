import pytest

from deployments.adaptive.reading.final import NO_CALL, answer_of, is_unchanged
from deployments.adaptive.reading.short import is_value, same_answer
from deployments.adaptive.reading.structured import read_calls, read_json

CALL = '[{"arguments": {"a": 1, "b": "x y"}, "name": "add"}]'
BAR = "\N{FULLWIDTH VERTICAL LINE}"


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>{"name": "add", "arguments": {"b": "x y", "a": 1.0}}</tool_call>',
        'Sure.\n<tool_call>\n{"name":"add","arguments":{"a":1,"b":"x y"}}\n</tool_call>\nDone.',
        '[TOOL_CALLS][{"name": "add", "arguments": {"a": 1, "b": "x y"}}]',
        '[{"name": "add", "parameters": {"a": 1, "b": "x y"}}]',
    ],
)
def test_a_call_is_its_name_and_its_arguments(reply):
    assert read_calls(reply) == CALL


def test_an_object_that_merely_has_a_name_keeps_its_other_fields():
    assert read_calls('{"name": "Al", "age": 30}') == '{"age": 30, "name": "Al"}'


def deepseek(name, arguments):
    inside = f"<{BAR}tool▁call▁begin{BAR}>{name}<{BAR}tool▁sep{BAR}>{arguments}"
    return f"<{BAR}tool▁calls▁begin{BAR}>{inside}<{BAR}tool▁call▁end{BAR}>"


def xml(name, arguments):
    return f"<tool_call>\n<function={name}>\n<parameter=a>{arguments}</parameter>\n</tool_call>"


@pytest.mark.parametrize("call", [deepseek, xml, "[TOOL_CALLS]{}[ARGS]{}".format])
def test_calls_in_other_formats_differ_when_a_name_or_an_argument_does(call):
    answers = [call("f", '{"a": 1}'), call("g", '{"a": 1}'), call("f", '{"a": 2}')]
    assert len(set(map(read_calls, answers)) - {""}) == 3
    assert read_calls(call("f", '{"a": 1}')) == read_calls(call("f", '{ "a":1 }'))


@pytest.mark.parametrize("text", ['{"a": 1', "It is {}", "[" * 100_000, "9" * 5000, ""])
def test_what_is_not_json_is_no_answer(text):
    assert read_json(text) == read_calls(text) == ""


@pytest.mark.parametrize(
    "answer",
    [
        *("\\text{Yes}", "\\text{(B) The quail is the second from the left}", "[]", "''"),
        *('"a b; c_d"', "['one', 'two', 'three']", "\\{1: \\text{None}, 2: \\text{None}\\}"),
    ],
)
def test_choices_and_a_programs_values_are_short_answers(answer):
    assert is_value(answer)


@pytest.mark.parametrize(
    ("first", "second", "equal"),
    [
        ("\\text{(B) 12/25/1937}", "B", True),
        ("(B)", "C", False),
        ("(A) and (C)", "(A) and (D)", False),
        ("J. K. Rowling", "J. R. R. Tolkien", False),
        ("\\text{No}", "no", True),
        ("[1, 0]", "[True, False]", False),
        ("\\{'a': [1, 2]\\}", '{"a":[1,2]}', True),
        ("'a b'", "'ab'", False),
        ("'Abc'", "\\text{Abc}", True),
        ("'Abc'", "abc", False),
        ("[1, 2]", "(1, 2)", False),
    ],
)
def test_they_are_compared_by_value(first, second, equal):
    assert same_answer(first, second) is same_answer(second, first) is equal


@pytest.mark.parametrize(
    ("kind", "content", "answer"),
    [
        ("short", "It is \\boxed{4}.", "4"),
        ("short", "Adding up, the final answer is **42**.", "42"),
        ("short", "So it goes.\n\n**Answer:** (B)", "(B)"),
        ("short", "\nYes.", "Yes"),
        ("short", "There are 3 ways to look at it, and 2 of them fail.", ""),
        ("open", "\\boxed{4}", ""),
        ("tool_call", "No function fits.", NO_CALL),
        ("json", '\n{"b": 1, "a": 2}', '{"a": 2, "b": 1}'),
    ],
)
def test_the_final_answer_is_read_only_where_the_reply_states_one(kind, content, answer):
    assert answer_of(kind, content) == answer


@pytest.mark.parametrize(
    ("early", "final", "unchanged"),
    [
        ("y = 2x + 3", "2x+3", True),
        ("36", "36^\\circ", True),
        ("5 \\text{ cm}", "5", True),
        ("x = 1", "y = 1", False),
        ("5 \\text{ cm}", "5 \\text{ km}", False),
    ],
)
def test_a_variable_or_a_unit_on_one_side_is_no_change(early, final, unchanged):
    assert is_unchanged("short", early, final) is unchanged
