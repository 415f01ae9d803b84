"""Follow an audited request to its end, and put what exits would have done in its last report."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from vllm.v1.engine import FinishReason

from cluster.messages import AnswerKind, Audit, LoopOptions, LoopReport, Probe
from cluster.stream import Delta, GenerationRequest
from deployments.adaptive.audit.scoring import FullRun, audit_of
from deployments.adaptive.chain import Chain
from deployments.adaptive.reading.final import answer_of
from deployments.adaptive.under_load import UnderLoad
from deployments.adaptive.vocabulary import Vocabulary

logger = logging.getLogger("ray.serve")


async def audited(
    deltas: AsyncGenerator[Delta, None],
    request: GenerationRequest,
    chain: Chain,
    vocabulary: Vocabulary,
    load: UnderLoad,
) -> AsyncGenerator[Delta, None]:
    assert request.adaptive is not None
    earlier = request.progress
    delivered = list(earlier.token_ids) if earlier else []
    reports = [LoopReport(), *(earlier.reports if earlier else ())]
    async with aclosing(deltas):
        async for delta in deltas:
            delivered += delta.output.new_token_ids
            if delta.report:
                reports.append(delta.report)
            ending = delta.output.finish_reason
            if load.has_met_a_cap:
                # Counting only those that end under the cap would favour easy requests.
                if delta.report or not reports[-1].ran_under_a_cap:
                    reports.append(replace(reports[-1], ran_under_a_cap=True))
                    delta.report = reports[-1]
            elif ending in (FinishReason.STOP, FinishReason.LENGTH):
                end = _end_of_thinking(delivered, chain, vocabulary)
                after = delivered[end:] if chain.has_markers else delivered
                is_whole = ending is FinishReason.STOP
                answer = _answer_in(after, request.adaptive.kind, vocabulary) if is_whole else ""
                run = FullRun(_probes_in(reports), end, len(delivered), answer)
                delta.report = replace(reports[-1], audit=_scored(run, request.adaptive))
            yield delta


def _scored(run: FullRun, options: LoopOptions) -> Audit | None:
    try:
        return audit_of(run, options)
    except Exception as error:  # The client's reply is good. The error's text may quote it.
        logger.warning("An audit counts as uncomparable, after a %s.", type(error).__name__)
        return None


def _end_of_thinking(delivered: list[int], chain: Chain, vocabulary: Vocabulary) -> int:
    """After a cutoff, `chain` does not hold the marker that was inserted."""
    if vocabulary.end_id in delivered:
        return delivered.index(vocabulary.end_id)
    return len(delivered) if chain.end is None else min(chain.end, len(delivered))


def _answer_in(token_ids: list[int], kind: AnswerKind, vocabulary: Vocabulary) -> str:
    has_end_token = bool(token_ids) and token_ids[-1] in vocabulary.boundaries
    text = vocabulary.decode(token_ids[:-1] if has_end_token else token_ids)
    return answer_of(kind, text.split(vocabulary.markers.end)[-1] if vocabulary.markers else text)


def _probes_in(reports: list[LoopReport]) -> list[Probe]:
    probes = (report.last_probe for report in reports)
    return list({probe.position: probe for probe in probes if probe}.values())
