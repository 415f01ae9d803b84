"""Our fields on vLLM's routes: `adaptive_compute` and `deadline_ms` in, and a report out."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import VLLMValidationError

from cluster.messages import AdaptiveOutcome, LoopOptions, LoopReport
from deployments.adaptive.config import AdaptiveSettings, InvalidOption, resolve_votes
from deployments.adaptive.reading.task import Task
from deployments.gateway.openai import reports, vote_usage, voting
from deployments.gateway.openai.reports import FIELD, Annotator
from deployments.gateway.openai.request_context import RequestContext, current_context
from deployments.gateway.openai.usage import UsageReporter
from deployments.gateway.tenants.config import Tenant
from deployments.patches import choice_states, reply_fields
from deployments.patches.handlers import Api, Handler, wrap_handlers

MAX_DEADLINE_MS = 10**12

_ANNOTATORS: dict[Api, Annotator] = {
    "openai": reports.add_to_chunks,
    "anthropic": reports.add_to_anthropic_event,
    "cohere": reports.add_to_cohere_event,
    "tokens": reports.add_to_chunks,
}
_ABOUT_THINKING = ("thinking_token_budget", "chat_template_kwargs")
_NO_DEFAULTS = AdaptiveSettings()

_Resolve = Callable[[Mapping[str, Any], Task, Tenant], LoopOptions | None]


class Extensions:
    def __init__(
        self,
        resolve: _Resolve,
        resolve_for_an_adapter: _Resolve,
        settings_of: Callable[[Tenant], AdaptiveSettings],
        usage: UsageReporter,
        on_finish: Callable[[LoopOptions, LoopReport, int, str], None],
    ) -> None:
        """`on_finish` gets each finished choice once, with its index and its tenant.

        Each round of a response with built-in tools is a choice.
        """
        self._on_finish = on_finish
        self._resolve, self._resolve_for_an_adapter = resolve, resolve_for_an_adapter
        self._settings_of = settings_of
        self._usage = usage

    def install(self, state: Any) -> None:
        wrap_handlers(state, self._wrap)
        reply_fields.add_to_responses(state, reports.add_to_response)
        reply_fields.keep_in_converted_replies(state, FIELD)

    def _wrap(self, handler: Handler, api: Api) -> Handler:
        annotate = _ANNOTATORS.get(api)

        async def handle(request: Any, raw_request: Any = None) -> Any:
            context = current_context()
            _read_nulls_as_defaults(request)
            if api == "tokens":
                _read_votes_only(context)
            else:
                self._read_our_fields(request, context)
            result = await handler(request, raw_request)
            if annotate is None or not context.has_reports:
                return result
            stated = partial(_stated_usage, raw_request)
            if hasattr(result, "aclose"):
                if context.votes:
                    result = vote_usage.add_to_stream(result, context, stated)
                return reports.add_to_stream(result, annotate, context)
            vote_usage.add_to_usages(context, getattr(result, "usage", None), stated())
            if api == "tokens":
                return await reports.add_to_tokens_reply(result, context)
            return reports.add_to_completion(result, context)

        return handle

    def _read_our_fields(self, request: Any, context: RequestContext) -> None:
        standard = {name: getattr(request, name, None) for name in _ABOUT_THINKING}
        standard["reasoning_effort"] = _effort_of(request)
        fields = {**(request.model_extra or context.extra_fields), **standard}
        try:
            options = self._resolve(fields, context.task, context.tenant)
            votes = resolve_votes(self._settings_of(context.tenant), fields, context.task)
            deadline = _deadline(fields.get("deadline_ms"))
        except InvalidOption as error:
            raise VLLMValidationError(str(error), parameter=error.field) from None
        if getattr(request, "use_beam_search", False):  # It asks for one token at a time.
            voting.refuse_if_asked_for(votes, "cannot be used with beam search")
            return
        context.votes = voting.within_max_n(votes, context)
        asked = fields.get(FIELD)
        context.options, context.deadline, context.on_report = options, deadline, self._count
        if options:
            context.options_for_an_adapter = partial(
                self._resolve_for_an_adapter, fields, context.task, context.tenant
            )
        context.keeps_chunks = _needs_single_tokens(request)
        context.sets_own_reserve = (
            isinstance(asked, dict) and asked.get("answer_reserve") is not None
        )

    def _count(self, context: RequestContext, index: int) -> None:
        choice = context.choices[index]
        report = choice.final_report
        assert report is not None and choice.options is not None
        outcome = AdaptiveOutcome(
            report.exit,
            report.probes,
            report.probe_tokens,
            report.discarded_tokens,
            report.probe_latencies,
            report.reason,
        )
        self._usage.add(choice.engine, outcome)
        if not choice.vote:  # Its samples were not audited.
            self._on_finish(choice.options, report, index, context.tenant.name)


def _read_votes_only(context: RequestContext) -> None:
    """The route for token ids has no early exit, and votes only if the request itself says so."""
    fields = context.extra_fields
    try:
        if votes := resolve_votes(_NO_DEFAULTS, fields, context.task):
            context.votes = voting.within_max_n(votes, context)
            context.deadline = _deadline(fields.get("deadline_ms"))
    except InvalidOption as error:
        raise VLLMValidationError(str(error), parameter=error.field) from None


def _stated_usage(raw_request: Any) -> Any:
    return raw_request and choice_states.stated_usage(raw_request.scope)


def _read_nulls_as_defaults(request: Any) -> None:
    """Replace two nulls that vLLM accepts in a request, and then fails on in its response."""
    if isinstance(request, ResponsesRequest):
        request.background = request.background or False
        request.truncation = request.truncation or "disabled"


def _effort_of(request: Any) -> str | None:
    """The reasoning effort. vLLM has already turned an Anthropic request into a chat request."""
    if isinstance(request, ResponsesRequest):
        return request.reasoning and request.reasoning.effort
    return getattr(request, "reasoning_effort", None)


def _needs_single_tokens(request: Any) -> bool:
    """Whether vLLM would get this stream wrong if several tokens came in one chunk.

    Some of its tool parsers lose a call, and the Responses API gives the answer the wrong logprobs.
    """
    if not getattr(request, "stream", False):
        return False
    has_logprobs = isinstance(request, ResponsesRequest) and request.is_include_output_logprobs()
    return has_logprobs or bool(getattr(request, "tools", None))


def _deadline(milliseconds: Any) -> float | None:
    if milliseconds is None:
        return None
    if type(milliseconds) not in (int, float) or not 0 < milliseconds <= MAX_DEADLINE_MS:
        raise InvalidOption("deadline_ms", f"must be a number above 0, up to {MAX_DEADLINE_MS}")
    return time.time() + milliseconds / 1000
