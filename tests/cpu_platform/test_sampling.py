"""Sampling options on a real engine. Expected tokens come from transformers' logits."""

import json
import re
from collections import Counter

import pytest
import torch
from tokenizers import Tokenizer
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from cpu_platform.platform import TorchCpuPlatform
from tests.support.models import tiny_dense
from tests.support.ranks import greedy, new_prompt
from tests.support.reference import assert_greedy_matches, logits_of_completion, reference_logits
from tests.support.tokenizer import EOS


def token_id(text):
    return Tokenizer.from_file(f"{tiny_dense()}/tokenizer.json").token_to_id(text)


def tokens_of(output):
    return list(output.outputs[0].token_ids)


def generate_beside_a_plain_request(engine, prompt, params):
    """The neighbour shows that an option changes its own row of the batch and no other."""
    plain, output = engine.generate([(prompt, greedy(params.max_tokens)), (prompt, params)])
    assert_greedy_matches(engine.model, [plain])
    assert tokens_of(output) != tokens_of(plain)
    return output


def test_a_seed_fixes_the_sample_whatever_else_is_in_the_batch(engine):
    prompt = new_prompt(12)

    def seeded(seed):
        return prompt, SamplingParams(seed=seed, max_tokens=24, ignore_eos=True)

    (alone,) = engine.generate([seeded(7)])
    other, crowded, negative = engine.generate([seeded(8), seeded(7), seeded(-7)])
    assert tokens_of(crowded) == tokens_of(alone)
    assert len({tuple(tokens_of(output)) for output in (alone, other, negative)}) == 3


def test_samples_follow_the_models_distribution(engine):
    prompt, draws, temperature, top_k = new_prompt(5), 600, 1.5, 5
    options = {"temperature": temperature, "top_k": top_k, "max_tokens": 1}
    outputs = engine.generate([(prompt, SamplingParams(seed=i, **options)) for i in range(draws)])
    seen = Counter(tokens_of(output)[0] for output in outputs)

    logits, tokens = reference_logits(engine.model, prompt)[-1].topk(top_k)
    assert set(seen) == set(tokens.tolist())
    for token, p in zip(tokens.tolist(), (logits / temperature).softmax(0).tolist(), strict=True):
        assert seen[token] == pytest.approx(draws * p, abs=4 * (draws * p * (1 - p)) ** 0.5)


@pytest.mark.parametrize("option", ["top_p", "min_p"])
def test_a_probability_cut_off_keeps_only_the_likely_tokens(engine, option):
    params = SamplingParams(seed=0, max_tokens=60, ignore_eos=True, **{option: 0.4})
    output = generate_beside_a_plain_request(engine, new_prompt(9), params)
    rows = logits_of_completion(engine.model, output).softmax(dim=-1)
    for token, p in zip(tokens_of(output), rows, strict=True):
        assert p[p > p[token]].sum() < 0.4 if option == "top_p" else p[token] >= 0.4 * p.max()


def test_penalties_follow_their_definitions(engine):
    prompt = new_prompt(40)
    params = greedy(80, repetition_penalty=1.3, frequency_penalty=-0.4, presence_penalty=0.7)
    output = generate_beside_a_plain_request(engine, prompt, params)
    rows, tokens = logits_of_completion(engine.model, output), tokens_of(output)
    for step, logits in enumerate(rows):
        seen = list({*prompt, *tokens[:step]})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        for token, count in Counter(tokens[:step]).items():
            logits[token] -= -0.4 * count + 0.7
        assert tokens[step] == logits.argmax()


def test_logit_bias_is_added_to_the_logits(engine):
    bias = {token: 3.0 if token % 2 else -3.0 for token in range(0, 300, 3)}
    output = generate_beside_a_plain_request(engine, new_prompt(9), greedy(30, logit_bias=bias))
    logits = logits_of_completion(engine.model, output)
    logits[:, list(bias)] += torch.tensor(list(bias.values()))
    assert tokens_of(output) == logits.argmax(dim=-1).tolist()


def test_only_allowed_tokens_are_picked(engine):
    allowed = [0, 11, 40, 77, 300]
    params = greedy(20, allowed_token_ids=allowed)
    output = generate_beside_a_plain_request(engine, new_prompt(9), params)
    best = logits_of_completion(engine.model, output)[:, allowed].argmax(dim=-1)
    assert tokens_of(output) == [allowed[index] for index in best]


def test_min_tokens_holds_back_the_end_token(engine):
    eager_to_stop = {"logit_bias": {token_id(EOS): 100}, "ignore_eos": False}
    outputs = engine.generate(
        [(new_prompt(9), greedy(20, min_tokens=count, **eager_to_stop)) for count in (0, 1, 6)]
    )
    assert [tokens_of(output).index(token_id(EOS)) for output in outputs] == [0, 1, 6]


def test_structured_output_obeys_its_grammar(engine):
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "blue"]}, "big": {"type": "boolean"}},
        "required": ["colour", "big"],
        "additionalProperties": False,
    }
    no_padding = {token_id(space): -100 for space in ("Ġ", "Ċ", "ĊĊ", "ĉ", "č")}
    as_json, as_regex = (
        SamplingParams(
            seed=0, max_tokens=200, logit_bias=no_padding, structured_outputs=constraint, **more
        )
        for constraint, more in [
            (StructuredOutputsParams(json=schema), {}),
            # The grammar ends before `min_tokens`, which must then give way.
            (StructuredOutputsParams(regex=r"\d{3}-[a-c]"), {"min_tokens": 50}),
        ]
    )
    answered = "<think>so</think>"  # a grammar binds only after the reasoning
    first, second = engine.generate([(answered, as_json), (answered, as_regex)])
    answer = json.loads(first.outputs[0].text)
    assert answer["colour"] in ("red", "blue") and isinstance(answer["big"], bool)
    assert re.fullmatch(r"\d{3}-[a-c]", second.outputs[0].text)


def test_the_thinking_budget_closes_the_reasoning(engine):
    prompt = [*new_prompt(6), token_id("<think>")]
    output = generate_beside_a_plain_request(engine, prompt, greedy(12, thinking_token_budget=7))
    assert tokens_of(output).index(token_id("</think>")) == 7


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("allowed_token_ids", {"allowed_token_ids": [1] * 1025}),
        ("stop_token_ids", {"stop_token_ids": list(range(128)), "min_tokens": 1}),
    ],
)
def test_a_request_that_would_overflow_the_sampler_is_refused(engine, name, options):
    with pytest.raises(VLLMValidationError, match=name):
        engine.generate([(new_prompt(3), greedy(2, **options))])
    assert_greedy_matches(engine.model, engine.generate([(new_prompt(3), greedy(2))]))


def test_too_many_logit_biases_are_refused():
    params = SamplingParams(logit_bias=dict.fromkeys(range(1025), 1.0))
    with pytest.raises(VLLMValidationError, match="logit_bias has 1025 entries"):
        TorchCpuPlatform.validate_request({}, params)
