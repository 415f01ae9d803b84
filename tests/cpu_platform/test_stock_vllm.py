"""vLLM's own front doors work through the plugin, with no flag or variable of ours."""

import pytest
from vllm import LLM

from tests.support.models import tiny_moe
from tests.support.ranks import greedy, new_prompt
from tests.support.reference import (
    assert_greedy_matches,
    assert_logprobs_match,
    logits_of_completion,
    reference_logits,
)
from tests.support.server import free_port, running, server_environment

pytestmark = pytest.mark.slow


def generate_offline(model, prompts, params, **options):
    llm = LLM(model, **options)
    try:
        return llm.generate(prompts, params)
    finally:
        llm.llm_engine.engine_core.shutdown()


def test_a_real_dense_model_matches_transformers():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts = ["The capital of France is", "def fibonacci(n):", "Count with me: one, two, " * 20]
    assert_greedy_matches(model, generate_offline(model, prompts, greedy(12), max_model_len=512))


def test_bfloat16_stays_near_float32():
    prompts = [{"prompt_token_ids": list(range(start, start + 20))} for start in (0, 40)]
    for output in generate_offline(tiny_moe(), prompts, greedy(3), dtype="bfloat16"):
        expected = logits_of_completion(tiny_moe(), output).log_softmax(dim=-1)
        # Eight bits of precision, through three layers, on logits of up to 10.
        assert_logprobs_match(output.outputs[0].logprobs, expected, tolerance=0.5)


def test_vllm_serve_splits_steps_and_answers_a_refusal_with_400(tmp_path):
    port, model = free_port(), tiny_moe()
    command = ["vllm", "serve", model, "--host", "127.0.0.1", "--port", port]
    command += ["-dp", 2, "--enable-expert-parallel", "--api-server-count", 1, "--enable-dbo"]
    command += ["--dbo-decode-token-threshold", 2, "--dbo-prefill-token-threshold", 2]
    # Only so that the test can read the step counts.
    environment = server_environment(tmp_path) | {"VLLM_SERVER_DEV_MODE": "1"}
    with running(command, port, tmp_path, environment=environment) as server:
        too_many = {"prompt": "Hi", "allowed_token_ids": [1] * 2000}
        refused = server.http.post("/v1/completions", json=too_many)
        prompts = [new_prompt(10) for _ in range(12)]
        request = {"prompt": prompts, "max_tokens": 40, "temperature": 0, "return_token_ids": True}
        choices = server.http.post("/v1/completions", json=request).json()["choices"]
        steps = server.http.post("/collective_rpc", json={"method": "ubatch_steps"}).json()

    assert refused.status_code == 400 and "allowed_token_ids" in refused.text
    assert 2 in [microbatches for microbatches, _, _ in steps["results"][0]]
    for prompt, choice in zip(prompts, choices, strict=True):
        logits = reference_logits(model, prompt + choice["token_ids"][:-1])[len(prompt) - 1 :]
        assert choice["token_ids"] == logits.argmax(dim=-1).tolist()
