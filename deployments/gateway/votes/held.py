"""A sample's deltas, kept until it has won or lost."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from vllm.v1.engine import EngineCoreOutput

from cluster.stream import Delta

_LONGEST_RUN = 256
"""vLLM makes text of a delta in one turn of the event loop."""


class HeldDeltas:
    """Deltas that hold nothing but tokens are joined into runs, as each costs far more than those.

    Reports are dropped: the vote makes one of all its samples'.
    """

    def __init__(self) -> None:
        self._deltas: deque[Delta] = deque()
        self._run: Delta | None = None
        """The last delta, if more tokens may be added to it."""

    def __bool__(self) -> bool:
        return bool(self._deltas)

    def add(self, delta: Delta) -> None:
        output, run = delta.output, self._run
        if not _has_only_tokens(output):
            self._run = None
            self._deltas.append(replace(delta, report=None))
        elif run and len(run.output.new_token_ids) < _LONGEST_RUN:
            run.output.new_token_ids += output.new_token_ids
        else:
            self._run = _with_tokens(delta, list(output.new_token_ids))
            self._deltas.append(self._run)

    def take(self) -> Delta:
        if (delta := self._deltas.popleft()) is self._run:
            self._run = None
        return delta


def one_by_one(delta: Delta, first: int = 0) -> Iterator[Delta]:
    """A run's tokens before `first` together, and the rest one at a time. Only a run is cut."""
    tokens = delta.output.new_token_ids
    if first >= len(tokens) or not _has_only_tokens(delta.output):
        yield delta
        return
    if first > 0:
        yield _with_tokens(delta, tokens[:first])
    for token in tokens[max(first, 0) :]:
        yield _with_tokens(delta, [token])


def _with_tokens(delta: Delta, tokens: list[int]) -> Delta:
    return Delta(EngineCoreOutput(delta.output.request_id, tokens), delta.engine, delta.timestamp)


def _has_only_tokens(output: EngineCoreOutput) -> bool:
    """The fields that are not tested here come only with a stream's first delta or its last."""
    return (
        output.finish_reason is None
        and output.new_logprobs is None
        and output.prefill_stats is None
        and output.new_prompt_logprobs_tensors is None
        and output.prompt_token_id_logprobs is None
        and output.routed_experts is None
        and output.new_sampling_mask is None
        and output.watermarking is None
        and not (output.events or output.num_nans_in_logits)
    )
