"""Add the tokens of the samples that lost a vote to `usage`. vLLM counts only the winner's."""

import json
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from functools import reduce
from typing import Any

from vllm.entrypoints.openai.responses.protocol import ResponseUsage
from vllm.entrypoints.serve.engine.protocol import UsageInfo

from deployments.gateway.openai.request_context import Choice, RequestContext
from deployments.gateway.votes.reading import Spent


def of_losers(choices: Iterable[Choice]) -> Spent:
    return reduce(Spent.plus, (each.vote.spent_by_losers for each in choices if each.vote), Spent())


def add_to_usages(context: RequestContext, *usages: UsageInfo | None) -> None:
    """Some of `usages` may be one object."""
    losers = of_losers(context.choices)
    for usage in {id(each): each for each in usages if each and losers.tokens}.values():
        usage.completion_tokens = (usage.completion_tokens or 0) + losers.tokens
        usage.total_tokens += losers.tokens
        if (details := usage.completion_tokens_details) and details.reasoning_tokens is not None:
            details.reasoning_tokens += losers.reasoning_tokens


def add_to_response(usage: ResponseUsage, losers: Spent) -> None:
    usage.output_tokens += losers.tokens
    usage.total_tokens += losers.tokens
    usage.output_tokens_details.reasoning_tokens += losers.reasoning_tokens


def add_to_json(usage: dict[str, Any], losers: Spent) -> None:
    """`usage` has OpenAI's fields, Anthropic's or Cohere's."""
    for name in ("completion_tokens", "total_tokens", "output_tokens"):
        if usage.get(name) is not None:
            usage[name] += losers.tokens
    if usage.get("reasoning_tokens") is not None:
        usage["reasoning_tokens"] += losers.reasoning_tokens
    for name in ("completion_tokens_details", "billed_units", "tokens"):
        if usage.get(name):
            add_to_json(usage[name], losers)


async def add_to_stream(
    stream: AsyncGenerator[str, None],
    context: RequestContext,
    stated: Callable[[], UsageInfo | None],
) -> AsyncGenerator[str, None]:
    """`stated` gives the usage that vLLM leaves for the meter and the log once a stream is over."""
    try:
        async with aclosing(stream):
            async for piece in stream:
                # Inside a JSON string these quotes would be escaped, so content cannot match.
                if '"usage":{' in piece:
                    piece = "\n".join(_add_to_line(line, context) for line in piece.split("\n"))
                yield piece
    finally:
        add_to_usages(context, stated())


def _add_to_line(line: str, context: RequestContext) -> str:
    if not line.startswith("data: {"):
        return line
    event = json.loads(line.removeprefix("data: "))
    if not (usage := event.get("usage") or event.get("delta", {}).get("usage")):
        return line
    # A chunk of one choice counts that choice alone.
    indices = [choice["index"] for choice in event.get("choices", ())]
    own = [choice for index in indices for choice in context.choices[index : index + 1]]
    add_to_json(usage, of_losers(own if indices else context.choices))
    return "data: " + json.dumps(event, ensure_ascii=False, separators=(",", ":"))
