"""Limits that only GPU engines reach, since the CPU platform refuses these requests sooner."""

import pytest
import torch
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.worker.gpu.sample import logit_bias as sampler

from deployments.gateway.openai import engine_limits

END_OF_TEXT = 5000


def check(embeddings=None, **fields):
    params = SamplingParams(**fields)
    params.update_from_generation_config({}, END_OF_TEXT)
    engine_limits.check(
        EngineCoreRequest("id", [7], None, params, None, 0, None, None, None, embeddings)
    )


@pytest.mark.parametrize(
    ("name", "container", "most"),
    [
        ("logit_bias", lambda ids: dict.fromkeys(ids, 1.0), sampler.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("allowed_token_ids", list, sampler.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("stop_token_ids", list, sampler.MAX_NUM_STOP_TOKEN_IDS - 1),  # One is the model's.
    ],
)
def test_a_list_may_fill_the_samplers_table_and_no_more(name, container, most):
    check(min_tokens=1, **{name: container(range(most))})
    with pytest.raises(VLLMValidationError, match=name):
        check(min_tokens=1, **{name: container(range(most + 1))})


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_embeddings_must_be_finite(value):
    check(torch.ones(2, 4))
    with pytest.raises(VLLMValidationError, match="prompt_embeds"):
        check(torch.tensor([[1, value]]))
