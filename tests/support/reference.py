"""What transformers, in float32, says that a model should produce."""

from functools import lru_cache

TOLERANCE = 1e-3


@lru_cache(maxsize=1)
def reference_model(model: str):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)  # spinning threads would starve the engines under test
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)


def reference_logits(model: str, token_ids):
    """Row `i` scores the token that follows `token_ids[: i + 1]`."""
    import torch

    return reference_model(model)(torch.tensor([list(token_ids)])).logits[0]


def logits_of_completion(model: str, output):
    """Row `i` scores the `i`th generated token of a vLLM `RequestOutput`, given those before."""
    prompt, completion = output.prompt_token_ids, output.outputs[0].token_ids
    return reference_logits(model, [*prompt, *completion[:-1]])[len(prompt) - 1 :]


def assert_greedy_matches(model: str, outputs) -> None:
    """Each token is the one transformers picks, and every reported logprob agrees with it."""
    assert outputs
    for output in outputs:
        completion = output.outputs[0]
        expected = logits_of_completion(model, output).log_softmax(dim=-1)
        picked, best = list(completion.token_ids), expected.argmax(dim=-1).tolist()
        assert picked == best, f"picked {picked}, where transformers picks {best}"
        assert_logprobs_match(completion.logprobs, expected)


def assert_logprobs_match(reported, expected) -> None:
    for candidates, row in zip(reported, expected, strict=True):
        assert candidates
        for token, entry in candidates.items():
            error = abs(entry.logprob - row[token].item())
            assert error <= TOLERANCE, f"token {token}'s logprob is off by {error}"
