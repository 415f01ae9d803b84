"""The recorded probes that a server would have sent, as it would have read them."""

import math
from collections.abc import Iterator
from dataclasses import replace

from cluster.messages import LoopOptions
from deployments.adaptive.methods import Logprob, Method, Probe, Prompting
from deployments.adaptive.reading.short import is_value, read_answer
from deployments.adaptive.schedule import Schedule
from thinkserve.bench.traces.format import RecordedProbe, Trace

CLOSING_TOKENS = 2
"""A line break and the marker."""
_CHARACTERS_IN_A_TOKEN = 3.5


def options_for_run(trace: Trace, options: LoopOptions) -> LoopOptions:
    reads_whole = options.method == "answer"
    kind = trace.kind if reads_whole or trace.kind == "short" else "open"
    return replace(options, kind=kind, tool_defaults=trace.defaults)


def probes_sent(trace: Trace, method: Method, every_probe: bool = False) -> Iterator[Probe]:
    """The recorded probes that the live schedule would have sent, or `every_probe`."""
    schedule = Schedule(method, suffix_tokens(trace, method.options))
    for recorded in trace.probes if method.options.kind != "open" else ():
        position = recorded.position
        if not every_probe and not (
            schedule.is_due(position) and position <= trace.thinking_tokens
        ):
            continue
        allowance = recorded.cost
        if not every_probe:
            allowance = min(schedule.allowance(position), _tokens_read(recorded, trace, method))
        probe = as_probe(recorded, allowance, trace, schedule.prefill_at(position))
        schedule.record(probe)
        yield probe


def suffix_tokens(trace: Trace, options: LoopOptions) -> int:
    """The length of what a probe appends. If the trace does not say, it is estimated."""
    if trace.suffix_tokens:
        return trace.suffix_tokens
    if trace.kind != "short":
        return CLOSING_TOKENS
    return math.ceil(len(options.prompt) / _CHARACTERS_IN_A_TOKEN)


def _tokens_read(recorded: RecordedProbe, trace: Trace, method: Method) -> int:
    """Where a server would end the reply. Some traces go on after the model has begun to think."""
    if method.options.must_close_thinking and trace.kind == "short":
        for cost, token in enumerate((recorded.tokens or [])[: recorded.cost - 2], start=2):
            if "}" in token and method.has_seen_enough(as_probe(recorded, cost, trace, 0)):
                return cost
    return recorded.cost


def as_probe(recorded: RecordedProbe, allowance: int, trace: Trace, prefill: int) -> Probe:
    """The probe as a server would have seen it, cut short if it cost more than its allowance."""
    cost, text, tokens = min(recorded.cost, allowance), recorded.text, recorded.tokens
    is_whole = cost == recorded.cost
    if text is None or (tokens and not is_whole):
        text = "".join((tokens or [])[:cost])
    if trace.kind != "short":
        answer = trace.without_defaults(recorded.answer or "") if is_whole else ""
    elif is_whole and recorded.answer is not None:
        answer = recorded.answer if is_value(recorded.answer) else ""
    else:
        usual = Prompting if recorded.logprobs is None else Logprob
        answer = read_answer(trace.prompt or usual.default_prompt, text)
    kept = slice(None if is_whole else cost)
    logprobs, pieces = tuple(recorded.logprobs or ())[kept], tuple(tokens or ())[kept]
    closed = is_whole and recorded.closed_thinking
    return Probe(
        recorded.position, cost, text, answer, logprobs, closed, tokens=pieces, prefill=prefill
    )
