"""What a sample votes for, however its text is split into tokens."""

import pytest
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import get_tokenizer
from vllm.v1.engine import EngineCoreRequest

from deployments.adaptive.reading.task import Task
from deployments.adaptive.vocabulary import Markers, Vocabulary
from deployments.adaptive.votes.options import VoteOptions
from deployments.gateway.votes.reading import SampleText

CALL = '{"arguments": {"a": 1}, "name": "add"}'


@pytest.fixture
def answer_in(model):
    """The answer of a sample that comes in one delta. Each marker takes several tokens."""
    tokenizer = get_tokenizer(model("qwen3"))
    vocabulary = Vocabulary(tokenizer, Markers("<mull>", "</mull>", "</mull>", "<a_tool_call>"))

    def read(kind, text):
        core = EngineCoreRequest("id", [5], None, SamplingParams(), None, 0, None, None, None)
        options = VoteOptions(3, "lead", Task(kind), has_tools=kind == "tool_call")
        sample = SampleText(core, options, tokenizer, vocabulary)
        sample.add(vocabulary.encode(text), ends_in_stop_token=False)
        return sample.answer(has_run_out=False, ends_in_stop_token=False)

    return read


@pytest.mark.parametrize(
    ("kind", "rest", "answer"),
    [
        ("short", "</mull>\n42", "42"),
        ("short", "", ""),
        ("json", '</mull>\n{"a": 1}', '{"a": 1}'),
        ("tool_call", f"</mull>{CALL}", f"[{CALL}]"),
        ("tool_call", f"<a_tool_call>{CALL}</a_tool_call>", f"[{CALL}]"),
    ],
)
def test_the_answer_is_read_after_a_marker_of_several_tokens(kind, rest, answer, answer_in):
    assert answer_in(kind, "<mull>Maybe \\boxed{41}." + rest) == answer
