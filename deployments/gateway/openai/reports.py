"""Put each finished choice's report into the reply, on each of vLLM's APIs."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateResponseBase
from vllm.entrypoints.scale_out.token_in_token_out.serving import RenderedGenerateResponse

from cluster.messages import LoopReport, VoteReport
from deployments.gateway.openai import vote_usage
from deployments.gateway.openai.request_context import RequestContext, current_context

FIELD = "adaptive_compute"

Annotator = Callable[[str, RequestContext], str]
"""Adds the reports to one piece of an event stream."""


def _fields_for(context: RequestContext, index: int) -> dict[str, Any]:
    """What to add to a finished choice: its report, if early exit was on or a vote was wanted."""
    choice = context.choices[index] if context.choices else None
    if choice is None or choice.final_report is None:
        return {}
    return {FIELD: _as_json(choice.final_report, choice.vote_report)}


def _as_json(report: LoopReport, vote: VoteReport | None) -> dict[str, Any]:
    return report.as_json() | ({"vote": vote.as_json()} if vote else {})


def add_to_completion(result: Any, context: RequestContext) -> Any:
    """`result` is a whole completion or an error. Other APIs have yet to convert it."""
    for choice in getattr(result, "choices", ()):
        for name, value in _fields_for(context, choice.index).items():
            setattr(choice, name, value)
    return result


async def add_to_tokens_reply(result: Any, context: RequestContext) -> Any:
    """`result` is a whole reply of the route for token ids, whose choices take no other fields."""

    def render() -> RenderedGenerateResponse:
        if isinstance(result, RenderedGenerateResponse):
            reply = json.loads(b"".join(result.parts))
            vote_usage.add_to_json(reply["usage"], vote_usage.of_losers(context.choices))
        else:
            reply = result.model_dump(mode="json")
        for choice in reply["choices"]:
            choice |= _fields_for(context, choice["index"])
        return RenderedGenerateResponse([json.dumps(reply, separators=(",", ":")).encode()])

    is_reply = isinstance(result, GenerateResponseBase | RenderedGenerateResponse)
    return await asyncio.to_thread(render) if is_reply else result


def add_to_chunks(piece: str, context: RequestContext) -> str:
    # Inside a JSON string these quotes would be escaped, so content cannot match.
    if '"finish_reason":"' not in piece:
        return piece
    return "\n".join(_annotate_line(line, context) for line in piece.split("\n"))


def _annotate_line(line: str, context: RequestContext) -> str:
    if not line.startswith("data: {"):
        return line
    chunk = json.loads(line.removeprefix("data: "))
    for choice in chunk.get("choices", ()):
        if choice.get("finish_reason"):
            choice |= _fields_for(context, choice["index"])
    return "data: " + json.dumps(chunk, ensure_ascii=False, separators=(",", ":"))


def add_to_anthropic_event(event: str, context: RequestContext) -> str:
    has_stop_reason = event.startswith("event: message_delta\n")
    return _with_report(event, context) if has_stop_reason else event


def add_to_cohere_event(event: str, context: RequestContext) -> str:
    is_last = '"type":"message-end"' in event  # In content, the quotes would be escaped.
    return _with_report(event, context) if is_last else event


def _with_report(event: str, context: RequestContext) -> str:
    head, _, data = event.partition("data: ")
    fields = json.loads(data) | _fields_for(context, 0)
    return f"{head}data: {json.dumps(fields, separators=(',', ':'))}\n\n"


def add_to_response(response: Any) -> None:
    """`response` is a finished reply of the Responses API. Its tally is that of its last round."""
    choices = current_context().choices  # A background task keeps its request's context.
    if rounds := [choice.final_report for choice in choices if choice.final_report]:
        setattr(response, FIELD, _as_json(_total(rounds), choices[-1].vote_report))
    if response.usage:
        vote_usage.add_to_response(response.usage, vote_usage.of_losers(choices))


def _total(rounds: list[LoopReport]) -> LoopReport:
    """With built-in tools a response thinks once for each call. Its usage sums the rounds too."""
    return replace(
        next((report for report in reversed(rounds) if report.exit == "early"), rounds[-1]),
        probes=sum(report.probes for report in rounds),
        probe_tokens=sum(report.probe_tokens for report in rounds),
        discarded_tokens=sum(report.discarded_tokens for report in rounds),
    )


async def add_to_stream(
    stream: AsyncGenerator[str, None], annotate: Annotator, context: RequestContext
) -> AsyncGenerator[str, None]:
    async with aclosing(stream):
        async for piece in stream:
            yield annotate(piece, context)
