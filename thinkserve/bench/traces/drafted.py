"""A recorded draft, as a server would have followed it and reported it."""

from dataclasses import replace

from cluster.messages import Draft, LoopOptions, Probe
from deployments.adaptive.drafts import judge_recorded, tokens_until_verdict
from thinkserve.bench.traces.format import RecordedProbe, Trace
from thinkserve.bench.traces.probes import CLOSING_TOKENS, as_probe, suffix_tokens

_HANDOVER_TOKENS = 2
"""An estimate of how far a request runs on while the one that replaces it reaches the engine."""


def draft_of(trace: Trace, options: LoopOptions, max_tokens: int | None = None) -> Draft | None:
    """The run's draft, up to its verdict under `options`. None if a server would try none."""
    threshold, kind = options.draft_threshold, options.kind
    if threshold is None or kind == "open" or not (trace.guess if kind == "short" else trace.draft):
        return None
    start, closing = trace.thinking_start or 0, trace.closing_tokens or CLOSING_TOKENS
    guess = None
    if trace.guess:
        guess = as_probe(trace.guess, trace.guess.cost, trace, suffix_tokens(trace, options))
    guessed = guess.cost if guess else 0
    room = None if max_tokens is None else max_tokens - start - closing
    # The model thinks a token for each token of the guess, and may finish before the guess does.
    is_in_time = start + guessed <= trace.thinking_tokens
    reply = _written(trace.draft, room, prefill=closing) if trace.draft and is_in_time else None
    draft = judge_recorded(options, guess, reply)
    followed = draft.confidences[: tokens_until_verdict(draft.confidences, threshold)]
    if len(followed) <= guessed:
        return judge_recorded(options, guess, None)
    return replace(
        draft,
        confidences=followed,
        dropped=guessed + _HANDOVER_TOKENS,
        lead=start + closing,
        restart=1,
        overrun=min(_HANDOVER_TOKENS, len(draft.confidences) - len(followed)),
    )


def _written(recorded: RecordedProbe, room: int | None, prefill: int) -> Probe | None:
    """The draft, as far as it fits in `room` tokens."""
    if room is not None and room <= 0:
        return None
    tokens, logprobs = tuple(recorded.tokens or ())[:room], tuple(recorded.logprobs or ())[:room]
    has_ended = recorded.closed_thinking and len(tokens) == len(recorded.tokens or ())
    text = recorded.text or "".join(tokens[:-1])  # The last token ends the reply.
    return Probe(
        recorded.position,
        len(tokens),
        text,
        "",
        logprobs,
        has_ended,
        tokens=tokens,
        prefill=prefill,
    )
