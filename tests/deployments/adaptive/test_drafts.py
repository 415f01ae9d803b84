"""How sure a draft counts as."""

import math

import pytest

from cluster.messages import Probe
from deployments.adaptive.config import AdaptiveSettings, options_for
from deployments.adaptive.drafts import closing_text, is_kept, judge_recorded, tokens_until_verdict
from deployments.adaptive.reading.task import Task

OBJECT = ["{\n", " ", ' "', "city", '":', ' "', "Lima", '",', ' "', "days", '":', " 3", "}"]
CALL = ["\n", "<tool_call>", '{"', "name", '":', ' "', "now", '"}', "</tool_call>"]


def judged(kind, tokens, odds):
    logprobs = tuple(math.log(odds.get(token, 1)) for token in tokens)
    reply = Probe(1, len(tokens), "".join(tokens), "", logprobs, True, tokens=tuple(tokens))
    return judge_recorded(options_for(AdaptiveSettings(), "", task=Task(kind)), None, reply)


def test_layout_does_not_count_and_the_least_sure_value_does():
    draft = judged("json", OBJECT, {"{\n": 0.2, " ": 0.1, '":': 0.3, "Lima": 0.95, " 3": 0.92})
    assert draft.confidences[-1] == pytest.approx(0.92)
    assert is_kept(draft, 0.9)
    assert not is_kept(draft, 0.93)


@pytest.mark.parametrize("token", ["city", "Lima", '",', "}"])
def test_a_doubt_about_a_name_a_value_or_whether_more_follows_drops_it_there(token):
    draft = judged("json", OBJECT, {token: 0.6})
    assert not is_kept(draft, 0.9)
    assert tokens_until_verdict(draft.confidences, 0.9) == OBJECT.index(token) + 1
    assert tokens_until_verdict(draft.confidences, 0.5) == len(OBJECT)


@pytest.mark.parametrize(("odds_of_a_call", "kept"), [(0.8, True), (0.45, False)])
def test_a_call_is_kept_only_if_the_model_would_rather_call_than_not(odds_of_a_call, kept):
    draft = judged("tool_call", CALL, {"<tool_call>": odds_of_a_call, "</tool_call>": 0.7})
    assert is_kept(draft, 0.9) is is_kept(draft, 0.1) is kept


def test_prose_before_a_call_drops_it_at_once():
    draft = judged("tool_call", ["\n", "Sure", *CALL], {})
    assert tokens_until_verdict(draft.confidences, 0.5) == 2
    assert not is_kept(draft, 0)


@pytest.mark.parametrize("opened", ["<think>", "<think>\n"])
def test_the_thinking_block_is_the_empty_one_of_chat_templates(opened):
    assert opened + closing_text("</think>", opened) == "<think>\n\n</think>"


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>{"name": "a"}</tool_call>\n<tool_call>{"name": "b"}</tool_call>',
        '[TOOL_CALLS]weather[ARGS]{"city": "Lima"}',
        "<tool_call><function=weather><parameter=city>Lima</parameter></function></tool_call>",
        '{"name": "weather", "parameters": {"city": "Lima"}}',
    ],
    ids=["hermes", "mistral", "xml", "bare"],
)
def test_each_familys_calls_can_be_kept(reply):
    assert is_kept(judged("tool_call", [reply], {}), 0.9)
