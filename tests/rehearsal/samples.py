"""Recorded samples as runs to act out, and which of them a request gets."""

import zlib

from deployments.gateway.votes.sample import SAMPLE_NUMBER
from thinkserve.bench.common.jsonl import read_jsonl
from thinkserve.bench.traces.format import Trace

MOST = 64
_TOKENS_ROUND_AN_ANSWER = 4
"""The closing marker, the box's two ends and the end token."""
_OPENING_TOKENS = 3


class RecordedSample(Trace):
    """Its `seed` is its place among the samples of its problem."""


def read_as_runs(path):
    """Empty if `path` is not a file of samples."""
    runs = []
    for _, problem in read_jsonl(path):
        if "samples" not in problem:
            return []
        runs += [_as_run(problem, *each) for each in enumerate(problem["samples"][:MOST])]
    return runs


def _as_run(problem, number, sample):
    """A sample with no answer ends in the middle of its thinking."""
    answer = sample["answer"] or ""
    answer_tokens = _TOKENS_ROUND_AN_ANSWER + len(answer.encode()) if answer else 0
    return RecordedSample(
        id=problem["id"],
        seed=number,
        model=problem.get("model", "none"),
        gold=problem.get("gold"),
        final_answer=answer,
        tokens=max(sample["tokens"], _OPENING_TOKENS + answer_tokens),
        answer_tokens=answer_tokens,
        probes=[],
    )


def number_of(request_id, params, has_samples):
    """A vote's samples have their numbers, so they come in the order in which replay takes them.

    Other requests differ only where there are recorded samples: by their seed, or else by chance.
    """
    if (number := (params.extra_args or {}).get(SAMPLE_NUMBER)) is not None:
        return number
    if not (has_samples and params.temperature):
        return None
    return (zlib.crc32(request_id.encode()) if params.seed is None else params.seed) % MOST
