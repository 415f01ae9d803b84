import gzip
import json
import time
from fractions import Fraction
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.adaptive.reading.final import answer_of, is_unchanged
from deployments.adaptive.reading.short import is_value, read_answer, same_answer
from deployments.adaptive.reading.structured import read_calls, read_json
from tests.support.data import shared_data

KINDS = ("short", "json", "tool_call")
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)

DIFFERENT = [
    *[(f"1{gap}1/2", "11/2") for gap in (" ", "\\,", "\\ ", "\\;", "~", "\\quad", "\\text{ }")],
    *[(f"3,{gap}100", other) for gap in (" ", "\\ ", "\\,") for other in ("3100", "3,100")],
    *[("1 2", "12"), ("$1$ $2$", "12"), ("1. 5", "1.5"), ("(1 -2)", "(1-2)"), ("2^1 0", "2^10")],
    *[("1\\frac{1}{2}", "11/2"), ("2\\frac{3}{2}", "7/2"), ("-1 1/2", "-1/2")],
    *[("0,125", "125"), ("1{,}5", "1, 5"), ("0011", "11"), ("010", "10"), ("01/02", "1/2")],
    *[("(1,200, 3)", "(1, 200,3)"), ("[1,200, 3)", "[1, 200,3)"), ("(1,000)", "1000")],
    *[("[1,000]", "[1,0]"), ("(10_2, 3)", "(102, 3)"), ("[1e999]", "[2e999]")],
    *[("[0.10000000000000000001]", "[0.1]"), ("{'a': 'x', 'a': 'y'}", "{'a': 'y'}")],
    *[("'12'", "12"), ("'True'", "True"), ("['a ', true]", "['a', true]")],
    *[("0.333...", "0.333"), ("no table", "notable"), ("ABC", "abc"), ("Maße", "Masse")],
    *[("(A) 5", "(A) 7"), ("(A) or B", "A"), ("(A) and C", "(A)"), ("(X) + 1", "X")],
    *[("5\\%", "5"), ("0.5%", "1/2"), ("5 \\text{ million}", "5"), ("2 \\text{ or more}", "2")],
    *[("\\sin 30^\\circ", "\\sin 30"), ("x = y = 2", "y = 2")],
]
EQUAL = [
    *[(f"3{mark}100", "3100") for mark in (",", "{,}", ",\\!", ",\\! ", "\\,")],
    *[("-1,234,567.50", "-1234567.5"), ("x + 1{,}000", "x+1,000"), ("073", "73")],
    *[("1 1/2", "1.5"), ("1\\frac{1}{2}", "3/2"), ("-2 \\tfrac14", "-2.25")],
    *[("\\frac 1 2", "0.5"), ("\\frac{-1}{2}", "- 1 / 2"), ("42.", "42"), ("YES", "yes")],
    *[("(2, 102)", "(2,102)"), ("[3, 102)", "[3,102)"), ("1, 2, 300", "1,2,300")],
    *[("2 \\pi r", "2\\pi r"), ("1 \\\\ 2", "1\\\\2"), ("\\text{New York}", "New York")],
    *[("(A) 0.5", "A) 1/2"), ("{'a': 1, 'b': 2}", "{'b':2,'a':1}")],
]


@pytest.mark.parametrize(("first", "second"), DIFFERENT)
def test_answers_that_may_differ_do(first, second):
    assert not is_unchanged("short", first, second)
    assert not is_unchanged("short", second, first)


@pytest.mark.parametrize(("first", "second"), EQUAL)
def test_spellings_of_one_answer_are_the_same(first, second):
    assert same_answer(first, second)
    assert same_answer(second, first)


@pytest.mark.parametrize(
    "number", ["1 1/2", "3, 100", ".5", "1e-5", "2^{10}", "\\frac{1}{2}", "3:45", "\u22125"]
)
def test_a_number_in_free_text_is_read_whole(number):
    assert read_answer("Ready?", f"Yes, it is {number}.") == number


@pytest.mark.parametrize(
    ("reply", "probe", "unchanged"),
    [
        ("a) \\boxed{3} b) \\boxed{4}", "4", False),
        ("a) \\boxed{3} b) \\boxed{4}", "3", False),
        ("a) \\boxed{3} b) \\boxed{4}", "3, 4", True),
        ("a) \\boxed{3} b) \\boxed{4}", "4, 3", False),
        ("\\boxed{3} and \\boxed{100}", "3,100", False),
        ("\\boxed{(A) red} and \\boxed{4}", "A", False),
        ("\\boxed{x = 5}, \\boxed{y = 5}, so \\boxed{5}", "5", False),
        ("\\boxed{3\\ } and \\boxed{4}", "4", False),
        ("".join(f"\\boxed{{{n}}}" for n in range(2000)), "1999", False),
        ("\\boxed{" + "9" * 5500 + "}", "9", False),
        ("\\boxed{4}. " * 2000, "4", True),
        ("\\boxed{x = 0.5}, so \\boxed{\\frac12}", "1/2", True),
        ("In a \\boxed{}: \\boxed{\\boxed{4}}", "4", True),
        ("The answer is 0.333...", "0.333", False),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_exit_must_give_every_answer_of_the_reply(reply, probe, unchanged):
    final = answer_of("short", reply)
    assert final  # An empty answer would make the run uncomparable.
    assert is_unchanged("short", probe, final) is unchanged


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("0.10000000000000000001", "0.1"),
        ("9007199254740993.0", "9007199254740992"),
        ("1e23", "99999999999999991611392"),
        ("1e999", "2e999"),
        ("1e999", "Infinity"),
        ("1e-999", "0"),
        ("1e" + "9" * 30, "NaN"),
        ('{"a": 1, "a": 2}', '{"a": 2}'),
        ("true", "1"),
    ],
)
@pytest.mark.parametrize(
    ("read", "form"),
    [
        (read_json, "[%s]"),
        (read_calls, '{"name": "f", "arguments": {"x": %s}}'),
        (read_calls, '<tool_call>{"name": "f", "arguments": {"x": %s}}</tool_call>'),
    ],
)
def test_json_that_python_would_read_as_equal_still_differs(read, form, first, second):
    assert len({read(form % first), read(form % second), ""}) == 3


@pytest.mark.parametrize(
    "form",
    [
        '{"name": "Al", "id": %d}',
        '{"name": "f", "arguments": {}, "parameters": {"a": %d}}',
        '<tool_call>{"name": "f"}</tool_call><tool_call>{"name": "g%d"}',
    ],
)
def test_no_part_of_a_call_is_dropped(form):
    assert read_calls(form % 1) != read_calls(form % 2)


def test_a_lone_surrogate_in_json_stays_an_escape():
    assert read_json('["\\ud800", "\\u00e9"]') == '["\\ud800", "é"]'


@pytest.mark.parametrize(
    "answer",
    [
        *("答案", "\\text{最终答案}", "'答案'", "答え", "정답", "คำตอบ", "उत्तर", "الإجابة"),
        *("respuesta", "\\text{Réponse}", "Antwort", "resposta", "risposta", "Ответ", "đáp án"),
        *("每天坚持练习", "ポスグレをおすすめします", "ควรฝึกฝนทุกวันอย่างสม่ำเสมอ"),
        *("매일 연습 하기", "हर दिन अभ्यास करें"),
    ],
)
def test_placeholders_and_phrases_in_other_languages_are_no_answer(answer):
    assert not is_value(answer)


@pytest.mark.parametrize(
    "answer", ["北京", "\\text{是}", "5 \\text{个}", "東京タワー", "서울", "नई दिल्ली", "Москва"]
)
def test_names_in_other_languages_are_answers(answer):
    assert is_value(answer)


def read_and_compare(first, second):
    is_value(first)
    read_answer("Ready?", first)
    read_answer("\\boxed{", first + "}")
    for kind in KINDS:
        for one, other in (first, second), (answer_of(kind, first), answer_of(kind, second)):
            assert is_unchanged(kind, one, one)
            assert is_unchanged(kind, one, other) is is_unchanged(kind, other, one)
    assert same_answer(first, second) is same_answer(second, first)


PIECES = [*"{}[]()'\"-./,:=^$%01 9\\xAe\n\0\ud800\u0660\u00b2答", "000", "1e999", "(A) ", "{,}"]
PIECES += ["\\frac", "\\text{", "\\boxed{", "\\,", "<tool_call>", '{"name":', "9" * 5500]
texts = st.lists(st.sampled_from(PIECES), max_size=10).map("".join)


@seeded
@given(texts, texts)
def test_any_two_texts_compare_and_in_either_order(first, second):
    read_and_compare(first, second)
    read_and_compare(first, f"\\boxed{{{first}}} \\boxed{{{second}}}")


@pytest.mark.parametrize(
    "text",
    ["1/0", "\\frac10", "1 0/0", "1/\u0660", f"[{'9' * 350}+1j]", "[" * 199 + "]" * 199],
    ids=lambda text: ascii(text[:12]),
)
def test_what_python_cannot_work_out_is_not_zero(text):
    read_and_compare(text, f" {text}\t")
    assert not same_answer(text, "0")


def test_json_of_any_depth_can_be_read():
    for depth in range(800, 1000):
        read_calls('{"name": "f", "arguments": %s}' % ("[" * depth + "]" * depth))
    assert read_json("[" * 100_000 + "]" * 100_000) == ""


@pytest.mark.parametrize(
    "piece",
    [
        "9",
        " ",
        "[",
        "{",
        ",000",
        "1 ",
        "A) ",
        "a",
        "答",
        "\\text{",
        "\\boxed{",
        "\\boxed{1}",
        "\\a",
    ],
    ids=ascii,
)
def test_a_long_answer_does_not_stall_the_event_loop(piece):
    text = "1" + piece * (50_000 // len(piece))
    started = time.process_time()
    read_and_compare(text, text + "2")
    assert time.process_time() - started < 1  # Work that grows with the square would take minutes.


@st.composite
def spelled_numbers(draw):
    """A number's value and one way to write it. Few digits, so that spellings nearly collide."""
    whole, above, below = (draw(st.sampled_from([1, 2, 11, 12, 100, 1100])) for _ in range(3))
    spellings = [
        (whole, f"{whole}"),
        (whole * 1000 + above % 1000, f"{whole:,},{above % 1000:03}"),
        (whole + Fraction(above, 10 ** len(str(above))), f"{whole}.{above}"),
        (Fraction(above, below), f"{above}/{below}"),
        (Fraction(above, below), f"\\frac{{{above}}}{{{below}}}"),
        (whole + Fraction(above, above + below), f"{whole} {above}/{above + below}"),
        (whole + Fraction(above, above + 1), f"{whole}\\dfrac{{{above}}}{{{above + 1}}}"),
    ]
    sign = draw(st.sampled_from([1, -1]))
    return [(sign * value, "-" * (sign < 0) + text) for value, text in spellings]


@settings(seeded, max_examples=60)
@given(spelled_numbers(), spelled_numbers())
def test_numbers_are_the_same_exactly_when_their_values_are(first, second):
    for (value, text), (other_value, other_text) in combinations(first + second, 2):
        assert is_unchanged("short", text, other_text) is (value == other_value)


@seeded
@given(st.integers(1, 9999), st.integers(0, 9999), st.sampled_from([" ", ", ", "\\;", ",\\ "]))
def test_two_numbers_are_never_one(first, second, gap):
    assert not is_unchanged("short", f"{first}{gap}{second}", f"{first}{second}")


def test_real_whole_numbers_equal_the_gold_one_only_if_their_digits_do():
    outcomes = set()
    for path in shared_data("votes").glob("*.jsonl.gz"):
        for problem in map(json.loads, gzip.decompress(path.read_bytes()).splitlines()):
            gold = str(problem["gold"])
            for answer in {sample["answer"] for sample in problem["samples"]}:
                is_same = is_unchanged("short", answer, gold)
                if answer.isdigit() and gold.isdigit():
                    assert is_same is (answer.lstrip("0") == gold.lstrip("0"))
                    outcomes.add(is_same)
    assert outcomes == {True, False}
