"""The forward pass and the cache, on a real engine, against transformers."""

import pytest

from tests.cpu_platform.conftest import BUDGET, CACHE_TOKENS, CONTEXT
from tests.support.models import WINDOW, tiny_sliding
from tests.support.ranks import Ranks, greedy, new_prompt
from tests.support.reference import assert_greedy_matches, assert_logprobs_match, reference_logits


def test_a_batch_of_mixed_lengths_matches_transformers(engine):
    lengths = [1, 2, 15, 16, 17, 17, 33, 90]
    outputs = engine.generate([(new_prompt(n), greedy(20 + i)) for i, n in enumerate(lengths)])
    assert_greedy_matches(engine.model, outputs)
    assert len({token for output in outputs for token in output.outputs[0].token_ids}) > 50


def test_a_prompt_above_the_token_budget_is_prefilled_in_chunks(engine):
    before = engine.steps()
    outputs = engine.generate([(new_prompt(2 * BUDGET + 50), greedy(4))])
    assert_greedy_matches(engine.model, outputs)
    assert (engine.steps() - before).total() == 3 + 3


def test_prompt_logprobs_match_across_chunks(engine):
    prompts = [new_prompt(7), new_prompt(BUDGET + 40)]
    outputs = engine.generate([(prompt, greedy(1, prompt_logprobs=2)) for prompt in prompts])
    for prompt, output in zip(prompts, outputs, strict=True):
        reported = output.prompt_logprobs[1:]
        assert all(token in entry for token, entry in zip(prompt[1:], reported, strict=True))
        assert_logprobs_match(reported, reference_logits(engine.model, prompt[:-1]).log_softmax(-1))


def test_a_cached_prefix_is_reused(engine):
    prefix = new_prompt(70)
    engine.generate([(prefix, greedy(1))])
    outputs = engine.generate([(prefix + new_prompt(9), greedy(8))])
    assert outputs[0].num_cached_tokens == 64
    assert_greedy_matches(engine.model, outputs)


def test_preempted_requests_resume_where_they_stopped(engine):
    prompt_tokens, new_tokens, requests = 128, 100, 8
    assert requests * prompt_tokens < CACHE_TOKENS < requests * (prompt_tokens + new_tokens)
    outputs = engine.generate(
        [(new_prompt(prompt_tokens), greedy(new_tokens)) for _ in range(requests)]
    )
    assert any(output.metrics.num_preemptions for output in outputs)
    assert_greedy_matches(engine.model, outputs)


def test_a_request_can_fill_the_whole_context(engine):
    outputs = engine.generate([(new_prompt(CONTEXT - 3), greedy(3, prompt_logprobs=0))])
    assert len(outputs[0].outputs[0].token_ids) == 3
    assert_greedy_matches(engine.model, outputs)


def test_a_dense_engine_refuses_microbatches(engine):
    with pytest.raises(Exception, match="need an MoE model"):
        engine.call("set_ubatch_count", 2)


@pytest.mark.slow
def test_sliding_windows_hold_through_chunks_decodes_and_cache_hits():
    options = {"max_num_batched_tokens": 64, "max_num_seqs": 8}
    with Ranks(tiny_sliding(), prefix_cache_retention_interval=None, **options) as engine:
        prompts = [new_prompt(n) for n in (3, WINDOW - 1, WINDOW, WINDOW + 1, 200)]
        outputs = engine.generate([(prompt, greedy(2 * WINDOW)) for prompt in prompts])
        outputs += engine.generate([(prompts[-1] + new_prompt(5), greedy(8))])
    assert outputs[-1].num_cached_tokens > WINDOW
    assert_greedy_matches(engine.model, outputs)
