"""Ask the model whether a request of unknown kind has a short answer to vote on."""

import logging

from cluster.stream import GenerationFailed
from deployments.adaptive.kind_asker import KindAsker
from deployments.adaptive.questions import ProbeRefused
from deployments.gateway.votes.sample import Sample

logger = logging.getLogger("ray.serve")

_TIMEOUT_S = 30


def can_be_asked_about(sample: Sample) -> bool:
    """Whether it has come far enough to show if the model thinks."""
    chain = sample.text.chain
    return bool(chain.token_ids) and (chain.start is not None or chain.end is not None)


async def wants_short_answer(kinds: KindAsker, sample: Sample, engine: str | None) -> bool:
    """False also if the model cannot be asked. The questions are put as its own thinking."""
    chain, request = sample.text.chain, sample.request
    if chain.start is None or request.core.prompt_embeds is not None:
        return False
    opening = chain.token_ids[: chain.start]
    try:
        return await kinds.ask(request, opening, engine, _TIMEOUT_S, lambda _: None) == "short"
    except (GenerationFailed, ProbeRefused, TimeoutError) as error:
        logger.debug("Asking for the kind of %s failed: %r", request.id, error)
        return False
