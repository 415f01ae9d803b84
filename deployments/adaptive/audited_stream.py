"""Follow an audited request to its end, and put what exits would have done in its last report."""

import logging
import math
from dataclasses import replace

from vllm.v1.engine import EngineCoreOutput, FinishReason

from cluster.messages import Audit, LoopReport, Probe, WrittenAnswer
from cluster.stream import Deliver, Delta, GenerationRequest
from deployments.adaptive.answer_writer import AnswerWriter
from deployments.adaptive.audit.scoring import (
    RESCUES,
    FullRun,
    audit_of,
    cutoff_effect,
    differs_from,
    settling_probe,
)
from deployments.adaptive.chain import Chain
from deployments.adaptive.cutoffs.watch import Cutoffs
from deployments.adaptive.prober import Backend
from deployments.adaptive.reading.final import answer_of, is_unchanged
from deployments.adaptive.reading.short import first_box
from deployments.adaptive.schedule import tokens_to_confirm
from deployments.adaptive.splice import is_self_contained
from deployments.adaptive.vocabulary import Vocabulary

logger = logging.getLogger("ray.serve")


class Audited:
    """Stands between early exit and `deliver`, and passes every delta on."""

    def __init__(
        self,
        request: GenerationRequest,
        chain: Chain,
        vocabulary: Vocabulary,
        cutoffs: Cutoffs,
        deliver: Deliver,
    ) -> None:
        assert request.adaptive is not None
        self._options, earlier = request.adaptive, request.progress
        self._chain, self._vocabulary, self._cutoffs = chain, vocabulary, cutoffs
        self._request, self._deliver = request, deliver
        self._ending: tuple[FullRun, Delta] | None = None
        self._delivered = list(earlier.token_ids) if earlier else []
        self._reports = [LoopReport(), *(earlier.reports if earlier else ())]
        self._ran_on = {probe.position: 0 for probe in _probes_in(self._reports)}
        """By a probe's position, how many more tokens the model had thought by its verdict."""

    def receive(self, delta: Delta) -> None:
        self._delivered += delta.output.new_token_ids
        if delta.report:
            self._reports.append(delta.report)
            if probe := delta.report.last_probe:
                self._ran_on.setdefault(probe.position, len(self._chain.token_ids) - probe.position)
        if (ending := delta.output.finish_reason) in (FinishReason.STOP, FinishReason.LENGTH):
            try:
                run, audit = self._score(has_run_out=ending is FinishReason.LENGTH)
                delta.report = replace(self._reports[-1], audit=audit)
                self._ending = run, delta
            except Exception as error:  # The reply is good. The error's text may quote it.
                logger.warning("An audit counts as uncomparable, after a %s.", type(error).__name__)
        self._deliver(delta)

    async def write_answer(self, writer: AnswerWriter, backend: Backend) -> None:
        """Call this once the reply has ended. See `AuditPlan.writes_at`."""
        plan, request = self._options.audit, self._request
        if not (plan and plan.writes_at is not None and self._ending):
            return
        (run, last), params = self._ending, request.core.sampling_params
        # Only the Gateway sees where a stop string would end the answer.
        if not run.answer or params.stop or request.on_trial or not is_self_contained(params):
            return
        try:
            if not (probe := settling_probe(run, self._options, plan.writes_at)):
                return
            writing = await writer.write(backend, request, self._chain, probe.position, last.engine)
            reply = _text_of(writing.token_ids, self._vocabulary)
            written = WrittenAnswer(
                plan,
                is_box_changed=not is_unchanged("short", probe.answer, run.answer),
                is_changed=differs_from(run, reply) if writing.is_finished else None,
                extra_tokens=len(writing.token_ids) + writing.discarded - run.answer_tokens,
                tokens=writing.generated,
                prefill=writing.prefill,
            )
        except Exception as error:  # The client has its reply, and must get no failure after it.
            logger.warning("An audit wrote no answer, after a %s.", type(error).__name__)
            return
        output = EngineCoreOutput(last.output.request_id, [])
        self._deliver(replace(last, output=output, report=LoopReport(written=written)))

    def _score(self, has_run_out: bool) -> tuple[FullRun, Audit]:
        """An answer that was written after a cutoff is not the full run's, and is not compared."""
        chain, vocabulary, cutoffs = self._chain, self._vocabulary, self._cutoffs
        delivered, report = self._delivered, self._reports[-1]
        options = replace(self._options, kind=report.kind or self._options.kind)
        preview = None if report.reason else cutoffs.preview()
        reason = report.reason or (preview and preview.reason)

        end = _end_of_thinking(delivered, chain, vocabulary)
        start = chain.start_of_marker(end) if chain.has_markers else 0
        reply = _text_of(delivered[start:], vocabulary)
        has_boxed = options.kind == "short" and bool(first_box(reply))
        is_lost = reason in RESCUES or (has_run_out and not (report.reason or has_boxed))
        reply = "" if is_lost or report.reason else reply
        # Shadow mode probes on where other requests would be cut off, or held near their limit.
        last = min(cutoffs.reserve_at, preview.position if preview else math.inf)
        probes = [probe for probe in _probes_in(self._reports) if probe.position < last]
        answer = answer_of(options.kind, reply, options.tool_defaults)
        drafted = next((each for each in self._reports if each.draft), LoopReport())
        draft_prefill = drafted.draft.prefill + drafted.draft.restart if drafted.draft else 0
        extra_at_exit, extra_tokens = self._extra_tokens(draft_prefill)
        run = FullRun(
            probes,
            thinking_tokens=end,
            tokens=len(delivered),
            answer=answer,
            is_lost=is_lost,
            prose=reply,
            extra_at_exit=extra_at_exit,
            extra_tokens=extra_tokens,
            draft=drafted.draft,
            question_tokens=drafted.prefill_tokens - draft_prefill,
            is_self_contained=is_self_contained(self._request.core.sampling_params),
        )
        audit = audit_of(run, options)
        if not reason:
            return run, audit
        position = preview.position if preview else report.closed_at
        return run, replace(audit, cutoff=(reason, cutoff_effect(run, options, reason, position)))

    def _extra_tokens(self, draft_prefill: int) -> tuple[dict[int, int], int]:
        """`FullRun.extra_at_exit` and `extra_tokens`, from the running totals in the reports."""
        at_exit: dict[int, int] = {}
        in_probes = extra = 0
        for report in self._reports:
            total, probe = report.probe_tokens + report.prefill_tokens, report.last_probe
            total -= draft_prefill if report.draft else 0
            if probe and probe.position not in at_exit:
                in_probes += probe.cost + probe.prefill
                late = max(0, self._ran_on[probe.position] - tokens_to_confirm(probe))
                at_exit[probe.position] = total - in_probes + late
            extra = total - in_probes
        return at_exit, extra


def _end_of_thinking(delivered: list[int], chain: Chain, vocabulary: Vocabulary) -> int:
    """After a cutoff, `chain` does not hold the marker that was inserted."""
    if vocabulary.end_id in delivered:
        return delivered.index(vocabulary.end_id)
    return len(delivered) if chain.end is None else min(chain.end, len(delivered))


def _text_of(token_ids: list[int], vocabulary: Vocabulary) -> str:
    """The text after the thinking."""
    has_end_token = bool(token_ids) and token_ids[-1] in vocabulary.boundaries
    text = vocabulary.decode(token_ids[:-1] if has_end_token else token_ids)
    return text.split(vocabulary.markers.end)[-1] if vocabulary.markers else text


def _probes_in(reports: list[LoopReport]) -> list[Probe]:
    probes = (report.last_probe for report in reports)
    return list({probe.position: probe for probe in probes if probe}.values())
