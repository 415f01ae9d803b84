"""Follows one rank's requests from step to step, and samples their tokens from a `Script`."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer
from transformers.utils import cached_file
from vllm.v1.outputs import DraftTokenIds, LogprobsLists, ModelRunnerOutput

from tests.rehearsal import samples
from tests.rehearsal.script import Script


class RankBatch(NamedTuple):
    """One rank's part of a step."""

    sizes: list[int]
    """How many tokens each request computes."""
    contexts: list[int]
    """How many tokens each request attends to, those of this step included."""
    prefills: dict[str, int]
    """The sizes of the requests that are still in their prompt, by id."""
    is_like_decode: bool
    """Whether vLLM lets it use a decode graph: no prefill has more than its one last token."""

    @classmethod
    def dummy(cls, config):
        """What an idle rank runs, as the others of its group need its experts."""
        return cls([config.uniform_decode_query_len], [0], {}, is_like_decode=True)


@dataclass(slots=True)
class _Request:
    reply: list[tuple[int, float]]
    prompt_length: int
    written: int
    to_prefill: int
    top_logprobs: int | None
    scores: list[tuple[int, float]]
    """Of its `logprob_token_ids`, which take the place of the top tokens."""


def script_for(config, runs):
    return Script(
        Tokenizer.from_file(cached_file(config.model_config.tokenizer, "tokenizer.json")), runs
    )


class ScriptedModel:
    def __init__(self, config, script):
        self._script = script
        self._drafts = config.num_speculative_tokens
        self._requests = {}

    def begin_step(self, step):
        """Take the scheduler's output. Returns the batch to run, or None if it is empty."""
        for request_id in step.finished_req_ids | (step.preempted_req_ids or set()):
            self._requests.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            prompt, known = new.prompt_token_ids, len(new.prefill_token_ids)
            wanted = new.sampling_params.logprob_token_ids
            sample = samples.number_of(new.req_id, new.sampling_params, self._script.has_samples)
            self._requests[new.req_id] = _Request(
                self._script.reply_to(prompt, sample),
                len(prompt),
                written=known - len(prompt),
                to_prefill=known - new.num_computed_tokens,
                top_logprobs=new.sampling_params.num_logprobs,
                scores=self._script.scores(prompt, wanted) if wanted else [],
            )
        self._step = step
        return self._batch() if step.total_num_scheduled_tokens else None

    def sample(self):
        request_ids = list(self._step.num_scheduled_tokens)
        written = [self._write(request_id) for request_id in request_ids]
        requests = [self._requests[request_id] for request_id in request_ids]
        asked = [each.top_logprobs for each in requests if each.top_logprobs is not None]
        return ModelRunnerOutput(
            req_ids=request_ids,
            sampled_token_ids=[[token for token, _ in pairs] for pairs in written],
            logprobs=_logprobs(written, requests, 1 + max(asked)) if asked else None,
        )

    def drafts(self):
        decoding = [key for key, request in self._requests.items() if not request.to_prefill]
        return DraftTokenIds(decoding, [[0] * self._drafts for _ in decoding])

    def _batch(self):
        sizes, drafted = self._step.num_scheduled_tokens, self._step.scheduled_spec_decode_tokens
        contexts, prefills, is_like_decode = [], {}, True
        for request_id, size in sizes.items():
            request = self._requests[request_id]
            known = request.prompt_length + request.written
            computed = known - (request.to_prefill or 1)
            contexts.append(computed + size)
            if request.to_prefill:
                prefills[request_id] = size
                is_like_decode &= computed > 0 and size - len(drafted.get(request_id, ())) == 1
        return RankBatch(list(sizes.values()), contexts, prefills, is_like_decode)

    def _write(self, request_id):
        request = self._requests[request_id]
        if request.to_prefill:
            scheduled = self._step.num_scheduled_tokens[request_id]
            request.to_prefill = max(0, request.to_prefill - scheduled)
            if request.to_prefill:
                return []
        drafted = len(self._step.scheduled_spec_decode_tokens.get(request_id, ()))
        start = request.written
        request.written += 1 + (start * 7 // 3) % (drafted + 1)  # From none of them to all.
        return [
            request.reply[i]
            if i < len(request.reply)
            else self._script.past_the_end(request.prompt_length + i)
            for i in range(start, request.written)
        ]


def _logprobs(written, requests, width):
    """Each token has no rival, so it fills its row, but for the scores that were asked for."""
    pairs = [pair for pairs in written for pair in pairs]
    token_ids = np.array([token for token, _ in pairs], np.int32)[:, None]
    logprobs = np.array([logprob for _, logprob in pairs], np.float32)[:, None]
    token_ids, logprobs = token_ids.repeat(width, axis=1), logprobs.repeat(width, axis=1)
    starts = np.cumsum([0, *map(len, written)]).tolist()
    for request, (start, end) in zip(requests, pairwise(starts), strict=True):
        for column, (token, logprob) in enumerate(request.scores, start=1):
            token_ids[start:end, column], logprobs[start:end, column] = token, logprob
    return LogprobsLists(token_ids, logprobs, np.ones(len(pairs), np.int32), starts)
