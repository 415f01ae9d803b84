"""Admit short prompts first, without starving long ones.

Install this folder wherever an engine runs, start the engine, and choose the policy by name:

    uv pip install ./examples/shortest_first_policy
    thinkserve scheduler set --policy shortest_first
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.request import Request

SECONDS_PER_TOKEN = 0.01


def rank(request: "Request") -> float:
    """Queue a request as if it had come later the longer it is: ten seconds per 1,000 tokens."""
    return request.arrival_time + request.num_prompt_tokens * SECONDS_PER_TOKEN
