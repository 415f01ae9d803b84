import pytest

from thinkserve.bench.common.grading import final_answer, is_correct


@pytest.mark.parametrize(
    ("answer", "gold", "correct"),
    [
        ("0.5", "\\frac{1}{2}", True),
        ("\\frac{9a+11}{20}", "\\frac{11+9a}{20}", True),
        ("\\$1,250", "1250", True),
        ("73", "073", True),
        ("[2,\\infty)", "(2,\\infty)", False),
        ("19", "18", False),
        ("", "0", False),
    ],
)
def test_answers_are_graded_by_value(answer, gold, correct):
    assert is_correct(answer, gold) is correct


@pytest.mark.parametrize(
    ("content", "answer"),
    [
        ("Not \\boxed{1} but \\boxed{\\frac{1}{2}}, in 3 steps.", "\\frac{1}{2}"),
        ("She sells 9 eggs, so the answer is 18.", "18"),
        ("I cannot say.", ""),
    ],
)
def test_the_final_answer_is_the_last_box_or_else_the_stated_value(content, answer):
    assert final_answer(content) == answer
