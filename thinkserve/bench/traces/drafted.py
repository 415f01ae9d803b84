"""What a server that tries a draft first would have done with a recorded draft."""

from dataclasses import dataclass, replace

from cluster.messages import Draft, LoopOptions, Probe
from deployments.adaptive.drafts import is_kept, judge_recorded, tokens_until_verdict
from thinkserve.bench.traces.format import RecordedProbe, Trace
from thinkserve.bench.traces.probes import CLOSING_TOKENS, as_probe, suffix_tokens

_HANDOVER_TOKENS = 2
"""An estimate of how far the thinking runs on while a draft's request reaches the engine."""


@dataclass(frozen=True, slots=True)
class DraftTrial:
    """A draft, judged at one threshold."""

    draft: Draft
    is_kept: bool
    reply_tokens: int
    """The length of the reply, with its empty thinking block. 0 unless the draft is kept."""
    discarded_tokens: int
    """All else that was generated: the guess, the thinking meanwhile, and a draft not kept."""
    prefill_tokens: int


def judged(trace: Trace, options: LoopOptions, max_tokens: int | None = None) -> Draft | None:
    """The run's draft, as a server would report it. None if a server would try none."""
    if options.kind == "open" or not (trace.guess if options.kind == "short" else trace.draft):
        return None
    start, closing = trace.thinking_start or 0, trace.closing_tokens or CLOSING_TOKENS
    guess = reply = None
    if trace.guess:
        guess = as_probe(trace.guess, trace.guess.cost, trace, suffix_tokens(trace, options))
    # If the thinking ends before the guess comes back, no draft is written.
    if trace.draft and not (guess and start + guess.cost > trace.thinking_tokens):
        room = None if max_tokens is None else max_tokens - start - closing
        reply = _written(trace.draft, room, prefill=closing)
    draft = judge_recorded(options, guess, reply)
    if reply is None:
        return draft
    # The model thinks one token for each token of the guess.
    dropped = (guess.cost if guess else 0) + _HANDOVER_TOKENS
    return replace(draft, dropped=dropped, lead=start + closing, restart=max(1, start))


def trial(trace: Trace, options: LoopOptions, max_tokens: int | None = None) -> DraftTrial | None:
    """None if drafts are off in `options`, or if the run has none."""
    threshold = options.draft_threshold
    if threshold is None or (draft := judged(trace, options, max_tokens)) is None:
        return None
    guessed, guess_prefill = (
        (trace.guess.cost, suffix_tokens(trace, options)) if trace.guess else (0, 0)
    )
    spent = tokens_until_verdict(draft.confidences, threshold)
    if is_kept(draft, threshold):
        reply_tokens = draft.lead + spent - guessed
        return DraftTrial(draft, True, reply_tokens, guessed + draft.dropped, guess_prefill)
    if spent <= guessed:  # No draft follows an unsure guess, so the thinking just goes on.
        return DraftTrial(draft, False, 0, guessed, guess_prefill)
    return DraftTrial(draft, False, 0, spent + draft.dropped, draft.prefill + draft.restart)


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
