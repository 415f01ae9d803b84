"""Ops that turn the runner's per-request tables into one step's flat batch, and back.

Row `i` of the batch is the request in row `idx_mapping[i]` of the tables, and owns the tokens from
`query_start_loc[i]` up to `query_start_loc[i + 1]`. Speculation is refused, so a request samples
one token at most, and nothing is drafted or rejected.
"""

import torch
from torch import Tensor


def rows_and_offsets(query_start_loc: Tensor) -> tuple[Tensor, Tensor]:
    """For each token: its row of the batch, and its place among that row's tokens."""
    rows = torch.repeat_interleave(query_start_loc.diff().long())
    return rows, torch.arange(len(rows)) - query_start_loc[rows]


def gather_block_table(
    block_table: Tensor,
    output: Tensor,
    idx_mapping: Tensor,
    num_blocks: Tensor,
    num_reqs_padded: int,
) -> None:
    """Copy each request's blocks into its row of `output`, which arrives zeroed."""
    lengths = num_blocks[idx_mapping]
    width = int(lengths.max())
    in_use = torch.arange(width) < lengths[:, None]
    output[: len(idx_mapping), :width] = block_table[idx_mapping, :width] * in_use


def compute_slot_mapping(
    block_table: Tensor,
    slot_mapping: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    mapping_enabled: bool,
    pad_slot_id: int,
) -> None:
    """Find the cache slot that each token's key and value go to."""
    slot_mapping.fill_(pad_slot_id)
    if mapping_enabled:
        rows, _ = rows_and_offsets(query_start_loc)
        blocks = block_table[idx_mapping[rows], positions // block_size].long()
        slot_mapping[: len(rows)] = blocks * block_size + positions % block_size


def copy_prefill_tokens(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """Fill `input_ids` from the requests' histories. Only drafters read `next_prefill_tokens`."""
    requests, positions = _requests_and_positions(idx_mapping, query_start_loc, num_computed_tokens)
    input_ids[: len(requests)] = all_token_ids[requests, positions]


def compute_positions(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    """Fill each token's position, and each request's length once this step has run."""
    _, positions = _requests_and_positions(idx_mapping, query_start_loc, num_computed_tokens)
    pos[: len(positions)] = positions
    seq_lens[: len(idx_mapping)] = num_computed_tokens[idx_mapping] + query_start_loc.diff()
    seq_lens[len(idx_mapping) :] = 0


def copy_sampled_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Tensor:
    """Feed each decoding request its last sample. Returns the tokens to compute logits for."""
    last_tokens = query_start_loc[1:].long() - 1
    decoding = seq_lens > prefill_len[idx_mapping]
    samples = last_sampled_tokens[idx_mapping[decoding], 0]
    input_ids[last_tokens[decoding]] = samples.to(input_ids.dtype)
    return last_tokens


def next_prompt_tokens(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    """The token that follows each token. Past a prompt's end it is arbitrary, and unused."""
    requests, positions = _requests_and_positions(idx_mapping, query_start_loc, num_computed_tokens)
    return all_token_ids[requests, (positions + 1).clamp(max=all_token_ids.shape[1] - 1)].long()


def record_step(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    """Append the samples to the requests' histories, from which the CPU's penalties count.

    A pipeline's earlier stages get the samples later. They have counted the computed tokens by
    then, and give -1 for a request that has ended or needs no sample.
    """
    if query_start_loc is not None:
        num_computed_tokens[idx_mapping] += query_start_loc.diff()
    sampled = (num_sampled > 0) & (idx_mapping >= 0)
    requests, tokens = idx_mapping[sampled], sampled_tokens[sampled, 0]
    last_sampled_tokens[requests, 0] = tokens
    all_token_ids[requests, total_len[requests]] = tokens.to(all_token_ids.dtype)
    total_len[requests] += 1


def _requests_and_positions(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor
) -> tuple[Tensor, Tensor]:
    rows, offsets = rows_and_offsets(query_start_loc)
    requests = idx_mapping[rows]
    return requests, num_computed_tokens[requests] + offsets
