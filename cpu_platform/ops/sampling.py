"""Ops of the sampler. Row `i` of the logits belongs to request `expanded_idx_mapping[i]`."""

import numpy as np
import torch
from torch import Tensor


def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Sample one token per row. The noise depends only on the seed and position, not the batch."""
    scores = logits.float().numpy()
    tokens = scores.argmax(axis=1)
    temperatures = temperature[expanded_idx_mapping].numpy()
    unsigned_seeds = seeds[expanded_idx_mapping].numpy().view(np.uint64)
    for row in np.flatnonzero(temperatures):
        scaled = scores[row] / temperatures[row] if apply_temperature else scores[row]
        random = np.random.default_rng([int(unsigned_seeds[row]), int(positions[row])])
        # Always float64. In float32, a vocabulary's 100,000 draws too often include an exact 0,
        # whose token would then win however unlikely it is.
        tokens[row] = (scaled - np.log(random.standard_exponential(len(scaled)))).argmax()
    return torch.from_numpy(tokens)


def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens`, in that order and in place."""
    requests = expanded_idx_mapping

    rows, tokens = _entries(allowed_token_ids, requests, num_allowed_token_ids[requests])
    allowed = logits[rows, tokens]
    logits[rows.unique()] = -torch.inf
    logits[rows, tokens] = allowed

    rows, tokens = _entries(logit_bias_token_ids, requests, num_logit_bias[requests])
    _, biases = _entries(logit_bias, requests, num_logit_bias[requests])
    logits[rows, tokens] += biases

    too_short = positions + 1 < min_lens[requests]
    rows, tokens = _entries(stop_token_ids, requests, num_stop_token_ids[requests] * too_short)
    stops = logits[rows, tokens]
    logits[rows, tokens] = -torch.inf
    if check_all_masked_rows:
        # A finished grammar allows nothing but a stop token, and outranks `min_tokens`.
        stuck = logits.amax(dim=1).isneginf() & restore_when_all_masked[requests].bool()
        logits[rows, tokens] = torch.where(stuck[rows], stops, -torch.inf)


def _entries(table: Tensor, requests: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The first `lengths[i]` entries of each request's row of `table`, and the `i` of each."""
    rows, columns = (torch.arange(int(lengths.max())) < lengths[:, None]).nonzero(as_tuple=True)
    return rows, table[requests[rows], columns]
