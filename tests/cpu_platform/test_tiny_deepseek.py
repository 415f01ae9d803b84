"""The tiny DeepSeek models depend on each of their features, so a test notices a wrong one."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import tiny_deepseek_v2, tiny_deepseek_v3
from tests.support.reference import TOLERANCE, reference_logits

PROMPT = list(range(60, 90))


def load(model, **changes):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **changes)


def assert_a_comparison_would_fail(model, changed):
    expected = reference_logits(model, PROMPT).log_softmax(dim=-1).max(dim=-1)
    logprobs = changed(torch.tensor([PROMPT])).logits[0].log_softmax(dim=-1)
    errors = logprobs[range(len(PROMPT)), expected.indices] - expected.values
    assert errors.abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize("model", [tiny_deepseek_v2, tiny_deepseek_v3], ids=["v2", "v3"])
@pytest.mark.parametrize(
    "changes",
    [
        {"topk_group": 4},
        {"routed_scaling_factor": 1.0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}},
    ],
    ids=["groups", "scaling", "yarn"],
)
def test_a_setting_changes_the_output(model, changes):
    assert_a_comparison_would_fail(model(), load(model(), **changes))


@pytest.mark.parametrize(
    ("model", "part"),
    [
        (tiny_deepseek_v2, "shared_experts"),
        (tiny_deepseek_v3, "shared_experts"),
        (tiny_deepseek_v3, "e_score_correction_bias"),
    ],
)
def test_leaving_out_a_part_changes_the_output(model, part):
    changed = load(model())
    for name, weight in changed.state_dict().items():
        if part in name:
            weight.zero_()
    assert_a_comparison_would_fail(model(), changed)
