"""Cut the main stream and join the continuation to it, so that the client sees one response."""

from __future__ import annotations

import re
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import msgspec
import numpy as np
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import LogprobsLists

from cluster.stream import EC_TRANSFER, KV_TRANSFER, Delta, GenerationRequest
from scheduler_plugin.hints import Lane

# Two rules of `mistral_common`'s grammar: the thinking is optional, and the answer is free text.
_MISTRAL_BODY = re.compile(r"^body: (think\? |content\b)", re.MULTILINE)
_MISTRAL_CONTENT = "\ncontent: (/(.|\\n)+/)+\n"
_ABOUT_THE_END = ("finish_reason", "stop_reason", "kv_transfer_params", "ec_transfer_params")
_ABOUT_THE_PROMPT = (
    "prefill_stats",
    "events",
    "new_prompt_logprobs_tensors",
    "prompt_token_id_logprobs",
)


def split(delta: Delta, size: int) -> tuple[Delta, Delta]:
    """The first `size` tokens of a delta, and the rest."""
    output = delta.output
    tokens, logprobs = output.new_token_ids, output.new_logprobs
    head = msgspec.structs.replace(
        output,
        new_token_ids=tokens[:size],
        new_logprobs=_rows(logprobs, slice(size)),
        **dict.fromkeys(_ABOUT_THE_END),
    )
    rest = EngineCoreOutput(
        output.request_id,
        tokens[size:],
        _rows(logprobs, slice(size, None)),
        **{name: getattr(output, name) for name in _ABOUT_THE_END},
    )
    return replace(delta, output=head), replace(delta, output=rest)


def first_tokens(deltas: Sequence[Delta], count: int) -> list[Delta]:
    """The deltas that hold the first `count` tokens, and no others."""
    heads = []
    for delta in deltas:
        if count <= 0:
            break
        heads.append(split(delta, count)[0])
        count -= len(delta.output.new_token_ids)
    return heads


def remainder(request: GenerationRequest) -> GenerationRequest:
    """The request for what the client has yet to get, which is all of it before a failover."""
    if request.progress is None:
        return request
    return replace(request.continued(request.id, request.progress.token_ids), failover="loop_lost")


def continuation(
    request: GenerationRequest, delivered: Sequence[int], engine: str | None
) -> GenerationRequest:
    """The request for the answer. It takes over the main request's slot and its KV cache."""
    rest = request.continued(f"{request.id}-answer", delivered)
    # From here on a JSON schema applies, whatever the engine's parser makes of the prompt.
    core = msgspec.structs.replace(rest.core, reasoning_ended=True)
    return replace(
        rest, core=core, lane=Lane.CONTINUATION, engine=engine, parent=request.id, adaptive=None
    )


def is_self_contained(params: SamplingParams) -> bool:
    """Whether an answer can be written on trial under `params`, to be delivered or dropped.

    Some requests fix their length or their tokens. Others leave their KV blocks to another engine
    when they end, and a dropped answer would hold those for nobody.
    """
    is_forced = params.ignore_eos or params.min_tokens or params.trace_decode_token_ids
    return not (is_forced or {KV_TRANSFER, EC_TRANSFER} & (params.extra_args or {}).keys())


def to_be_judged(answer: GenerationRequest, most_tokens: int) -> GenerationRequest:
    """`answer` under its own sampling, but with a limit, and with the logprob of each token."""
    params = copy(answer.core.sampling_params)
    params.max_tokens = min(params.max_tokens, most_tokens)
    if params.num_logprobs is None:
        params.logprobs = 0
    return replace(answer, core=msgspec.structs.replace(answer.core, sampling_params=params))


def as_asked(request: GenerationRequest, delta: Delta) -> Delta:
    """A delta of an answer that was judged, without logprobs unless `request` wants them."""
    if request.core.sampling_params.num_logprobs is None:
        delta.output.new_logprobs = None
    return delta


def can_restart_after_thinking(constraint: StructuredOutputsParams) -> bool:
    """Whether a grammar that covers the thinking too also accepts the answer on its own.

    vLLM's `mistral` parser puts such a grammar on every chat request.
    """
    grammar = constraint.grammar or ""
    return _MISTRAL_CONTENT in grammar and bool(_MISTRAL_BODY.search(grammar))


def join(closing: list[int], first: Delta, unsent: Delta | None = None) -> list[Delta]:
    """A delta for the inserted `closing` tokens, if any, then the continuation's `first` delta.

    `unsent` is the main request's first delta, if the client never got it.
    """
    # Drop the fields about the continuation's own prompt and queueing: the client never sent it.
    outputs = [msgspec.structs.replace(first.output, **dict.fromkeys(_ABOUT_THE_PROMPT))]
    if closing:
        logprobs = _logprobs_of_inserted(closing, like=first.output.new_logprobs)
        outputs.insert(0, EngineCoreOutput(first.output.request_id, closing, logprobs))
    if unsent:
        for name in _ABOUT_THE_PROMPT:
            setattr(outputs[0], name, getattr(unsent.output, name))
    return [replace(first, output=output) for output in outputs]


def overwrite(delta: Delta, offset: int, token_id: int) -> None:
    """Put an inserted token in the place of one of the delta's own, so the count stays the same."""
    output = delta.output
    output.new_token_ids = [*output.new_token_ids]
    output.new_token_ids[offset] = token_id
    if (own := output.new_logprobs) and (row := _logprobs_of_inserted([token_id], like=own)):
        columns = [np.array(column) for column in own[:3]]  # The engine's may be read-only.
        for column, value in zip(columns, row[:3], strict=True):
            column[offset] = value[0]
        output.new_logprobs = LogprobsLists(*columns)


def _rows(logprobs: LogprobsLists | None, rows: slice) -> LogprobsLists | None:
    if logprobs is None:
        return None
    return LogprobsLists(
        logprobs.logprob_token_ids[rows],
        logprobs.logprobs[rows],
        logprobs.sampled_token_ranks[rows],
    )


def _logprobs_of_inserted(token_ids: list[int], like: LogprobsLists | None) -> LogprobsLists | None:
    """Logprobs that give each token a probability of 1 and no alternatives, shaped as `like`."""
    if like is None:
        return None
    column = np.array(token_ids, like.logprob_token_ids.dtype)[:, None]
    ids = np.repeat(column, like.logprob_token_ids.shape[1], axis=1)
    ranks = np.ones(len(token_ids), like.sampled_token_ranks.dtype)
    return LogprobsLists(ids, np.zeros(ids.shape, like.logprobs.dtype), ranks)
