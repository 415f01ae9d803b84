"""Grade an answer that the server rescued at the token limit as any other."""

from dataclasses import replace

from deployments.adaptive.reading.structured import read_json
from thinkserve.client.openai_api import Reply


def for_grading(reply: Reply) -> Reply:
    """A rescued reply ends in `length`, which a grader takes for a tool call that was cut off."""
    is_whole = reply.was_rescued and all(read_json(call["arguments"]) for call in reply.calls)
    return replace(reply, finish_reason="stop") if is_whole else reply
