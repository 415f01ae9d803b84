from dataclasses import asdict

import pytest

from tests.thinkserve.scripted_openai import early_exit
from thinkserve.bench.accuracy import online_output
from thinkserve.bench.accuracy.arms import Arm
from thinkserve.bench.accuracy.batch_figures import ArmRun, compare
from thinkserve.bench.common.problems import Problem
from thinkserve.bench.common.workload import Sample
from thinkserve.client.openai_api import Reply
from thinkserve.commands.chat import summary

RESCUE = early_exit() | {"reason": "max_tokens"}


def call(arguments, finish_reason, report=None):
    calls = [{"name": "now", "arguments": arguments}]
    return Reply(finish_reason=finish_reason, tokens=9, report=report, calls=calls)


@pytest.mark.parametrize(
    ("reply", "is_right"),
    [
        (call("{}", "length", RESCUE), True),
        (call('{"zo', "length", RESCUE), False),
        (call("{}", "length", early_exit() | {"reason": "settled"}), False),
    ],
    ids=["rescued", "rescued and cut off", "cut off"],
)
def test_a_rescued_tool_call_is_graded_if_it_is_whole(reply, is_right):
    body = {"messages": [], "tools": [{"type": "function", "function": {"name": "now"}}]}
    problem = Problem("0", "Time?", '[{"now": {}}]', "call", body)
    runs = [ArmRun(Arm("off", {}), [call("{}", "tool_calls")], 1), ArmRun(Arm("a", {}), [reply], 1)]
    off, arm = compare(runs, [problem])
    assert (off["accuracy"], arm["accuracy"], arm["changed"]) == (1, is_right, not is_right)

    point = {"arm": "a", "rate": 1, "requests": [{"reply": asdict(reply), "latency_s": 1}]}
    assert online_output.figures(point, [Sample(problem, 0)])["attainment"] == is_right


def test_chat_says_that_the_thinking_was_cut_for_a_rescued_answer():
    reply = Reply("Hm.", "42", "length", tokens=9, report=RESCUE)
    assert summary(reply, 1).startswith("Stopped thinking to leave tokens for the answer")
